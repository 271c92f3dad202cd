// The pages of workers, agents and schedules, and the chat.

import assert from "node:assert/strict";

import {
  addFixtures,
  assertAccessibleIfEnabled,
  getButton,
  model,
  server,
  OPT_IN_SKIP,
  testInBrowser,
  waitForText,
} from "./harness.js";
import { createTenant, waitUntil } from "./tenant.js";

const GREETER = { name: "greeter", description: "Greets customers.", model: "demo/greeter" };

addFixtures({
  replies: [
    { model: "greeter", text: "Hello." },
    { model: "payer", turn: 1, tool_calls: [{ name: "pay", arguments: { cents: 250 } }] },
    { model: "payer", text: "The payment is made." },
  ],
});

const putAgent = ({ callRpc }, agent) => callRpc("PutAgent", { definition: JSON.stringify(agent) });
const getView = (page, state) => page.locator(`.polling-view[data-state="${state}"]`);

async function sendMessage(page, text) {
  await page.getByRole("textbox", { name: "Message" }).fill(text);
  await page.keyboard.press("Enter");
}

testInBrowser(
  "an outage is shown as unknown or stale, and an action times out",
  async (page, t) => {
    const { buildUrl, startCall } = createTenant("outage");
    await startCall("refund");
    await page.clock.install();
    const preload = page.waitForRequest(/pages\/workers\.js$/);
    await page.goto(buildUrl("/inbox"));
    await getButton(page, "Grant").waitFor();
    await page.clock.fastForward(5000);
    await preload;
    await page.evaluate(async () => void (await import("./js/pages/workers.js")));

    server.sendSignal("SIGSTOP");
    t.after(() => server.sendSignal("SIGCONT"));
    await getButton(page, "Grant").click();
    await page.getByRole("button", { name: "Grant", disabled: true }).waitFor();
    await waitForText(page, "Waiting for the server…");
    await page.clock.fastForward(15_000);
    await page.getByText(/within 15 s\. The request may or may not have taken effect/).waitFor();
    await page.clock.fastForward(5000);
    await getView(page, "stale").waitFor();
    await page.getByRole("link", { name: "Workers" }).click();
    await page.getByRole("heading", { name: "Workers", exact: true }).waitFor();
    await page.clock.fastForward(5000);
    await waitForText(getView(page, "unknown"), "Unknown");
    assert.doesNotMatch(await page.locator("main").innerText(), /No worker|No tools/);
    server.sendSignal("SIGCONT");
    await page.getByRole("row", { name: /^pay .*needs approval.*The server/ }).waitFor();
    await assertAccessibleIfEnabled(page, "workers");

    await server.kill();
    try {
      await page.clock.fastForward(10_000);
      const notice = page.getByText(/^Not current\. The server cannot be reached/);
      await notice.waitFor();
      await assertAccessibleIfEnabled(page, "workers-stale");
      await page.setViewportSize({ width: 1440, height: 240 });
      await page.locator("main").evaluate((main) => main.scrollTo(0, main.scrollHeight));
      const { y, height } = await notice.boundingBox();
      assert.ok(y >= 48 && y + height <= 240, `the notice is at ${y} px`);
    } finally {
      await server.restart();
    }
    await getView(page, "current").waitFor();
  },
);

testInBrowser("a schedule is paused, triggered and resumed", async (page) => {
  const tenant = createTenant("schedules");
  await putAgent(tenant, GREETER);
  const run = { agent: "greeter", input: { task: "Go." } };
  for (const [name, timing] of Object.entries({
    nightly: { cron: "0 2 * * *", timezone: "Europe/Berlin" },
    weekly: { every_ms: 604_800_000 },
  })) {
    await tenant.callRpc("PutSchedule", { name, settings: { ...timing, ...run } });
  }
  await page.goto(tenant.buildUrl("/schedules"));
  const row = page.getByRole("row", { name: /nightly/ });
  await getButton(row, "Pause").click();
  await waitForText(row, "Paused");
  await getButton(row, "Trigger").click();
  await getButton(page, "Start the run").click();
  const runId = await page.getByRole("status").getByRole("link").innerText();
  assert.deepEqual((await tenant.waitForRun(runId)).labels, { schedule: "nightly" });
  await waitForText(row, "just now");
  await assertAccessibleIfEnabled(page, "schedules");
  await getButton(row, "Resume").click();
  await waitForText(row, "Active");
  await waitForText(page, "nightly is active.");
});

testInBrowser("an agent is inspected, paused and resumed", async (page) => {
  const tenant = createTenant("agents");
  await putAgent(tenant, GREETER);
  await putAgent(tenant, { name: "payer", model: "demo/payer", tools: ["pay"] });
  await page.goto(tenant.buildUrl("/agents"));
  const row = page.getByRole("row", { name: /greeter Greets customers.*demo\/greeter/ });
  await getButton(row, "Definition").click();
  await page.getByText(/"model": "demo\/greeter"/).waitFor();
  await page.keyboard.press("Escape");
  await getButton(row, "Pause").click();
  await getButton(page, "Pause the agent").click();
  await waitForText(row, "Paused");
  await assertAccessibleIfEnabled(page, "agents");
  const { run } = await tenant.callRpc("StartRun", { agent: "greeter", input: { task: "Hi." } });
  assert.equal(run.paused, true);
  await getButton(row, "Resume").click();
  await getButton(page, "Resume the agent").click();
  await waitForText(row, "Active");
  assert.equal((await tenant.waitForRun(run.run_id)).status, "success");
  await page.getByLabel("Name").fill("pay");
  await waitForText(page, "Showing 1 of 2.");
});

testInBrowser("a chat streams, survives a reload, and retracts a failed reply", async (page) => {
  const tenant = createTenant("chat");
  await putAgent(tenant, { name: "teller", model: "mock/one", stream: true });
  await page.goto(tenant.buildUrl("/agents"));
  await page.getByRole("link", { name: "Chat" }).click();
  await sendMessage(page, "Tell a story.");
  const firstReply = await model.waitForRequest();
  firstReply.sendText("Once upon");
  await waitForText(page, "Once upon");
  await page.reload();
  await waitForText(page, "Once upon");
  firstReply.sendText(" a time");
  firstReply.finish();
  await waitForText(page, "Success");

  await sendMessage(page, "Go on.");
  const secondReply = await model.waitForRequest();
  secondReply.sendText("Forbidden text");
  await waitForText(page, "Forbidden text");
  secondReply.finish("content_filter");
  await page.locator(".turn .error").waitFor();
  const texts = await page.locator(".prose").allTextContents();
  assert.deepEqual(texts.filter(Boolean), ["Tell a story.", "Once upon a time", "Go on."]);
  await assertAccessibleIfEnabled(page, "chat");
});

testInBrowser(
  "a call is granted in a chat, and a turn is stopped",
  async (page) => {
    const tenant = createTenant("chat-approval");
    await putAgent(tenant, { name: "payer", model: "demo/payer", tools: ["pay"] });
    await page.goto(tenant.buildUrl("/agents/payer/chat"));
    await sendMessage(page, "Pay it.");
    await waitUntil(async () => (await tenant.callRpc("ListApprovals", {})).approvals[0]);
    await sendMessage(page, "Hurry.");
    await page.locator('.action-result[data-state="failed"]').waitFor();
    assert.equal(await page.getByRole("textbox", { name: "Message" }).inputValue(), "Hurry.");
    await getButton(page, "Grant").click();
    await waitForText(page, "The payment is made.");
    await waitForText(page, "Granted");
    await assertAccessibleIfEnabled(page, "chat-approval");
    await page.getByRole("link", { name: "New chat" }).click();
    await waitForText(page, "Try payer");
    await sendMessage(page, "Pay it again.");
    await getButton(page, "Grant").waitFor();
    await getButton(page, "Stop").click();
    await waitForText(page.getByRole("article"), "Cancelled");
    await waitForText(page.locator(".turn > footer"), "Cancelled");
  },
  { skip: OPT_IN_SKIP },
);
