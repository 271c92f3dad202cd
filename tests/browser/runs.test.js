import assert from "node:assert/strict";

import {
  addFixtures,
  assertAccessible,
  getButton,
  model,
  server,
  testInBrowser,
  waitForText,
} from "./harness.js";
import { waitForNodeState, waitForStatus } from "./run-page.js";

const MARKUP = `<img src="x" onerror="document.title='run'"><script>document.title='run'</script><b>bold</b>&amp;`;
const PLAN = [
  { id: "first", description: MARKUP, depends_on: [] },
  { id: "second", description: "Then this.", depends_on: ["first"] },
];
const REPLIES = [
  { model: "clerk", turn: 1, tool_calls: [{ name: "note", arguments: { order: "A1" } }] },
  {
    model: "cashier",
    turn: 1,
    tool_calls: [{ name: "refund", arguments: '{"cents": 9007199254740993}' }],
  },
  { model: "scraper", turn: 1, tool_calls: [{ name: "scrape", arguments: { page: MARKUP } }] },
  { model: "dumper", turn: 1, tool_calls: [{ name: "dump", arguments: {} }] },
  { model: "dumper", text: "That was a lot." },
  { model: "planner", text: JSON.stringify({ steps: PLAN }) },
  { model: "other", text: "Another model answers." },
  { text: "Heard: {{last}}" },
];
const TOOLS = {
  note: { command: ["sh", "-c", "echo $RUNLOG_RUN_ID >> notes; echo noted"] },
  refund: { command: ["echo", "refunded"], requires_approval: true },
  scrape: { command: ["echo", MARKUP] },
  dump: { command: ["sh", "-c", "echo the start; seq 300000"] },
};
const PAYMENT_FSM = {
  name: "payment",
  algorithm: "fsm",
  initial: "unpaid",
  terminal: ["paid"],
  transitions: {
    unpaid: { "shop.paid": "paid", "shop.disputed": "held" },
    held: { "shop.settled": "unpaid" },
  },
};

addFixtures({ tools: TOOLS, replies: REPLIES });

/** Starts a tool loop with the model `demo/NAME`. */
function startToolLoop(id, name, overrides = {}) {
  const agent = { name, model: `demo/${name}`, tools: Object.keys(TOOLS), ...overrides };
  return server.startRun(id, agent, { task: "Please help." });
}

testInBrowser(
  "a run streams, and a reload in the middle loses and repeats nothing",
  async (page) => {
    await server.startRun(
      "story",
      { name: "teller", model: "mock/one", stream: true },
      { task: "Tell it." },
    );
    await page.goto("/#/runs/story");
    const reply = page.locator(".reply");
    const first = await model.waitForRequest();
    first.sendText("A false start");
    await waitForText(reply, "A false start");
    first.disconnect();

    const second = await model.waitForRequest();
    second.sendText("Once upon");
    await waitForText(reply, "Once upon");
    await page.reload();
    await waitForText(reply, "Once upon");
    await waitForStatus(page, "Running");
    second.sendText(" a time");
    await waitForText(reply, "Once upon a time");
    second.finish();
    await waitForStatus(page, "Success");
    await page.locator(".outcome").waitFor();
    assert.deepEqual(await page.locator(".prose").allTextContents(), [
      "Tell it.",
      "Once upon a time",
    ]);
    await waitForText(page.getByRole("listbox", { name: "Waterfall" }), "attempt 2");
  },
);

testInBrowser(
  "a call is denied on its run's page, and the model receives the reason",
  async (page) => {
    await startToolLoop("denied", "cashier");
    await page.goto("/#/runs/denied");
    await getButton(page, "Deny").click();
    await page.getByLabel("Reason").fill("too much");
    await getButton(page, "Deny the call").click();
    await page.locator(".reply", { hasText: /Heard: .*too much/ }).waitFor();
  },
);

testInBrowser("a fork keeps the results so far, and continues with another model", async (page) => {
  await startToolLoop("original", "clerk");
  await page.goto("/#/runs/original");
  await page.locator(".outcome").waitFor();
  await getButton(page.locator(".item.call"), "Fork from here").click();
  await waitForText(page.getByRole("dialog"), "aaa.tool.completed");
  await page.getByLabel("Model").fill("nowhere/model");
  await getButton(page, "Start the fork").click();
  await page
    .getByRole("alert")
    .getByText(/no provider "nowhere"/)
    .waitFor();
  await page.getByLabel("Model").fill("demo/other");
  await page.getByLabel("Steps", { exact: true }).fill("9");
  await getButton(page, "Start the fork").click();
  await waitForText(page, "Another model answers.");
  await waitForText(page.locator(".item.call"), "noted");
  await waitForText(page.locator(".usage"), "of 9");
  await page.locator(".metadata a", { hasText: /^original #\d+$/ }).waitFor();
  assert.equal(await server.readFile("notes"), "original\n");
});

testInBrowser("markup from a tool or a model stays text in every view", async (page) => {
  const assertMarkupIsEscaped = async () => {
    assert.equal(await page.locator("main").locator("img, script, b").count(), 0);
    assert.match(await page.title(), /runlog/);
  };
  await startToolLoop("markup", "scraper");
  await page.goto("/#/runs/markup?view=events");
  await waitForText(page.locator(".result"), MARKUP);
  await page.locator(".reply", { hasText: "<b>bold</b>&amp;" }).waitFor();
  await page.getByRole("option").filter({ hasText: "aaa.tool.completed" }).click();
  await page.getByLabel("Inspector", { exact: true }).getByText("<b>bold</b>&amp;").waitFor();
  await assertMarkupIsEscaped();

  const planner = { name: "planner", algorithm: "plan_and_execute", model: "demo/planner" };
  await server.startRun(
    "plan",
    { ...planner, executor: { model: "demo/other" } },
    { task: MARKUP },
  );
  await page.goto("/#/runs/plan");
  await waitForNodeState(page, "second", "done");
  await waitForText(page.locator(".node"), MARKUP);
  await assertMarkupIsEscaped();
});

testInBrowser("a result of over a megabyte is loaded on request", async (page) => {
  await startToolLoop("large", "dumper");
  await page.goto("/#/runs/large");
  await getButton(page.locator(".result"), "Load it").click();
  await page.locator(".result pre", { hasText: /^the start\s1\s2\s/ }).waitFor();
});

testInBrowser("an erased run shows a notice and no content", async (page) => {
  await startToolLoop("gone", "scraper");
  await server.runCommand("wait", "gone");
  await server.runCommand("erase", "gone");
  await page.goto("/#/runs/gone");
  await page.getByText("This run has been erased.").waitFor();
  assert.doesNotMatch(await page.locator("main").innerText(), /undefined|bold|Please help/);
});

testInBrowser(
  "a state machine's graph follows it through a restart of the server",
  async (page) => {
    await server.startRun("machine", PAYMENT_FSM, {});
    await page.goto("/#/runs/machine");
    await waitForNodeState(page, "unpaid", "current");
    await server.kill();
    await page.getByText("Not current.").waitFor();
    await server.restart();
    await server.runCommand("signal", "machine", "shop.disputed");
    await waitForNodeState(page, "held", "current");
    await waitForNodeState(page, "unpaid", "visited");
    await page.keyboard.press("c");
    await getButton(page, "Cancel the run").click();
    await waitForStatus(page, "Cancelled");
    await waitForNodeState(page, "paid", "not_reached");
  },
);

testInBrowser("a workflow's graph has each node's state", async (page) => {
  const nodes = [
    { id: "each", over: "range(3)", tool: "scrape", args: {} },
    { id: "never", when: "false", tool: "scrape" },
    { id: "gated", after: ["each", "never"], tool: "refund" },
    { id: "last", after: ["gated", "each"], tool: "scrape" },
  ];
  await server.startRun("flow", { name: "flow", algorithm: "workflow", nodes }, {});
  await page.goto("/#/runs/flow");
  const states = { each: "done", never: "skipped", gated: "waiting", last: "pending" };
  for (const [id, state] of Object.entries(states)) await waitForNodeState(page, id, state);
  await waitForText(page.locator(".node"), "3 of 3");
  assert.equal(await page.locator(".edge[data-taken]").count(), 2);
  await waitForText(page.locator(".waits"), "an approval of refund");
  const callNames = await page.locator(".item.call header strong").allTextContents();
  assert.deepEqual(callNames, ["each[0]", "each[1]", "each[2]", "gated"]);
  await assertAccessible(page, "workflow");
  await getButton(page, "Grant").click();
  await waitForNodeState(page, "last", "done");
});
