import assert from "node:assert/strict";

import {
  addFixtures,
  assertAccessible,
  assertAccessibleIfEnabled,
  getButton,
  OPT_IN_SKIP,
  testInBrowser,
  waitForText,
} from "./harness.js";
import { createTenant, getCard, waitUntil } from "./tenant.js";

const QUESTION = { question: "Which order do you mean?", choices: ["A1", "B2"] };

addFixtures({
  replies: [
    { model: "asker", turn: 1, tool_calls: [{ name: "ask_user", arguments: QUESTION }] },
    { model: "asker", text: "You chose {{last}}" },
  ],
});

const listCardLabels = (page) =>
  page.getByRole("article").evaluateAll((cards) => cards.map((card) => card.ariaLabel));

/** Parks the event `shop.paid` of a new run in the group `ledger`. */
async function parkEvent({ callRpc, startRun }, run_id) {
  const hello = { worker_id: "ledger", groups: [{ name: "ledger", types: ["shop.paid"] }] };
  await callRpc("AcquireTask", { hello, wait_ms: 1 });
  const transitions = { open: { "shop.closed": "closed" } };
  const states = { initial: "open", terminal: ["closed"], transitions };
  await startRun(run_id, { name: "order", algorithm: "fsm", ...states });
  await callRpc("Signal", { run_id, type: "shop.paid" });
  const { task } = await callRpc("AcquireTask", { hello, wait_ms: 60_000 });
  const failure = { type: "LedgerClosed", message: "the ledger is closed", park: true };
  await callRpc("CompleteTask", { result: { lease: task.lease, failure } });
}

testInBrowser("the inbox has every kind of item, oldest first, and settles each", async (page) => {
  const tenant = createTenant("kinds");
  const { callRpc, startRun, startCall, waitForRun } = tenant;
  await parkEvent(tenant, "order-7");
  await startCall("wire-2", {}, { tool: "wire" });
  await waitForRun("wire-2");
  const asker = { name: "support", model: "demo/asker", ask_user: true };
  await startRun("ticket-9", asker, { input: { task: "Refund it." }, user: "ann" });
  await waitUntil(async () => (await callRpc("ListQuestions", {})).questions[0]);
  const budget = { max_steps: 1, on_exhausted: "pause" };
  const nodes = ["first", "second"].map((id) => ({ id, model: "demo/asker", prompt: "Hi." }));
  await startRun("report-1", { name: "report", algorithm: "workflow", nodes }, { budget });
  await waitUntil(async () => (await callRpc("GetRun", { run_id: "report-1" })).run.paused);
  await startCall("refund-4", { user: "bob" });
  await tenant.waitForApproval("refund-4");

  await page.goto(tenant.buildUrl("/inbox"));
  await waitForText(page, "Showing 5 of 5 waiting.");
  assert.deepEqual(await listCardLabels(page), [
    "Parked event in order-7",
    "Unknown outcome in wire-2",
    "Question in ticket-9",
    "Exhausted budget in report-1",
    "Approval in refund-4",
  ]);
  await waitForText(page.getByRole("navigation"), "5");
  const approvalText = await getCard(page, "refund-4").innerText();
  assert.match(approvalText, /Agent\s+billing\s+User\s+bob.*Reason\s+\S.*Expires\s+never/s);
  await assertAccessible(page, "inbox");

  await page.getByLabel("User").fill("ann");
  await page.keyboard.press("Tab");
  await waitForText(page, "Showing 1 of 1 waiting.");
  await page.reload();
  await getButton(getCard(page, "ticket-9"), "B2").waitFor();
  assert.deepEqual(await listCardLabels(page), ["Question in ticket-9"]);
  await page.getByLabel("Kind").selectOption("approval");
  await waitForText(page, "Nothing matches");
  await page.getByRole("link", { name: "Inbox" }).click();

  await getButton(page, "Retry").click();
  await waitForText(getCard(page, "order-7"), "No longer parked");
  await getButton(page, "It took effect").click();
  await page.getByRole("textbox", { name: "Result" }).fill('{"transfer": 7}');
  await getButton(page, "Record it").click();
  await waitForText(page, 'The call took effect, with the result { "transfer": 7 }');
  await getButton(page, "B2").click();
  await waitForText(getCard(page, "ticket-9"), "Answered");
  assert.match((await waitForRun("ticket-9")).outcome.value.text, /You chose .*B2/);
  await getButton(page, "Raise the budget").click();
  await page.getByLabel("Steps").fill("5");
  await page.keyboard.press("Enter");
  await waitForText(getCard(page, "report-1"), "Budget changed");
  assert.equal((await waitForRun("report-1")).ledger.steps, 2);

  await getButton(page, "Edit").click();
  const editor = page.getByRole("textbox", { name: "Arguments" });
  for (const [text, expectedError] of [
    ["{", /not valid JSON/],
    ["null", /must be a JSON object/],
    ['{"cents": "many"}', /integer/],
  ]) {
    await editor.fill(text);
    await getButton(page, "Grant with these arguments").click();
    await page.getByRole("dialog").getByText(expectedError).waitFor();
  }
  await assertAccessibleIfEnabled(page, "inbox-edit");
  await editor.fill('{"cents": 9007199254740993}');
  await getButton(page, "Grant with these arguments").click();
  await waitForText(page, 'With the arguments { "cents": 9007199254740993 }');
  assert.equal((await waitForRun("refund-4")).status, "success");
  await waitForText(page, "Nothing else is waiting.");
  await assertAccessibleIfEnabled(page, "inbox-settled");
});

testInBrowser("a call is denied and another is granted by keyboard alone", async (page) => {
  const { buildUrl, startCall, waitForApproval, waitForRun } = createTenant("keyboard");
  await page.goto(buildUrl("/runs"));
  await page.getByRole("heading", { name: "Runs", exact: true }).waitFor();
  const pressKeys = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await pressKeys("g", "i");
  await waitForText(page, "Nothing is waiting");
  await startCall("first", { input: { cents: JSON.rawJSON("9007199254740993") } });
  await waitForApproval("first");
  await startCall("second");
  await waitForText(page, '{ "cents": 9007199254740993 }');
  await getCard(page, "second").waitFor();
  await pressKeys("j", "Tab", "Tab", "Enter", "n", "o", "Enter");
  await waitForText(getCard(page, "first"), "Denied");
  await waitForText(getCard(page, "first"), "no");
  await pressKeys("j", "Tab", "Tab", "Tab", "Tab", "Enter");
  await waitForText(getCard(page, "second"), "Granted");
  assert.equal((await waitForRun("second")).status, "success");
});

testInBrowser("calls beyond the first page stay pending when more arrive", async (page) => {
  const { buildUrl, callRpc, startCall, waitForApproval } = createTenant("inbox-pages");
  const startCalls = (run_id, count) =>
    startCall(run_id, {}, { over: `range(${count})`, max_parallel: count });
  await startCall("z-oldest");
  await waitForApproval("z-oldest");
  await startCalls("m-middle", 103);
  await waitUntil(async () => (await callRpc("ListApprovals", {})).next_page_token);
  await page.goto(buildUrl("/inbox"));
  await waitForText(page, "Showing 50 of at least 100 waiting.");
  await getButton(page, "Show more").click();
  await waitForText(page, "Showing 100 of at least 100 waiting.");
  await getButton(page, "Show more").click();
  await waitForText(page, "Showing 104 of 104 waiting.");

  // These sort first by id, and each fills a page.
  for (const run_id of ["a-large", "b-large"]) {
    const input = { memo: "x".repeat(600_000) };
    await startCall(run_id, { input }, { args: { memo: "${input.memo}" } });
    await waitForApproval(run_id);
  }
  await startCall("c-newest");
  await waitForText(page, "Showing 107 of 107 waiting.");
  const runIds = (await listCardLabels(page)).map((label) => label.split(" ").at(-1));
  assert.deepEqual(
    [...new Set(runIds)],
    ["z-oldest", "m-middle", "a-large", "b-large", "c-newest"],
  );
  assert.equal(await page.locator("article button.primary:enabled:visible").count(), 107);
  assert.equal(await page.locator("[data-settled]").count(), 0);
});

testInBrowser(
  "a card says that its call expired, or was cancelled or erased",
  async (page) => {
    const { buildUrl, callRpc, startCall } = createTenant("ends");
    await startCall("stopped");
    await startCall("deleted");
    await page.goto(buildUrl("/inbox"));
    await waitForText(page, "Showing 2 of 2 waiting.");
    // On a slow machine, a call can expire before the page lists it.
    const expiringCard = getCard(page, "late-\\d+").first();
    for (let attempt = 0; !(await expiringCard.isVisible()); attempt++) {
      await startCall(`late-${attempt}`, {}, { tool: "pay_soon" });
      await callRpc("WaitRun", { run_id: `late-${attempt}` });
    }
    await callRpc("CancelRun", { run_id: "stopped" });
    await callRpc("EraseRun", { run_id: "deleted", force: true });
    await waitForText(getCard(page, "stopped"), "Cancelled");
    await waitForText(expiringCard, "Expired");
    // A poll can come between the erasure's cancellation of the run and its end.
    await getCard(page, "deleted")
      .getByText(/^(Erased|Cancelled)$/)
      .waitFor();
    await waitForText(page, "Nothing else is waiting.");
    assert.equal(await getButton(page, "Grant").count(), 0);
  },
  { skip: OPT_IN_SKIP },
);
