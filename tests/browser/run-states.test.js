// A run's page shows only what the server or the log says.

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
import { buildMapAgent, WAITING_AGENT } from "./run-agents.js";
import { waitForNodeState, waitForStatus } from "./run-page.js";
import { createTenant, waitUntil } from "./tenant.js";

const STREAMING_AGENT = { name: "writer", model: "mock/one", stream: true };
const INPUT = { task: "Write it." };

addFixtures({
  tools: {
    slow_transfer: { command: ["sleep", "600"] },
    check_item: { command: ["grep", "-v", "1"], delivery: "at_least_once", max_attempts: 1 },
  },
  replies: [
    { model: "substitute", text: "The substitute answers." },
    { model: "reserve", text: "The reserve answers." },
    { model: "checker", until_turn: 2, tool_calls: [{ name: "check_item", arguments: {} }] },
    { model: "checker", text: "All is checked." },
  ],
});

const listSpanLabels = (page) =>
  page.locator(".span-label").evaluateAll((labels) => labels.map(({ title }) => title.trim()));

async function cancelRun(page) {
  await page.keyboard.press("c");
  await getButton(page, "Cancel the run").click();
  await waitForStatus(page, "Cancelled");
}

testInBrowser("filtered text is retracted, and a fork repeats the failed call", async (page) => {
  const { buildUrl, callRpc, startRun } = createTenant("filtered");
  await startRun("filtered", STREAMING_AGENT, { input: INPUT });
  await page.goto(buildUrl("/runs/filtered"));
  const reply = await model.waitForRequest();
  reply.sendReasoning("Forbidden reasoning");
  reply.sendText("Forbidden text");
  await waitForText(page.locator(".reply"), "Forbidden text");
  await waitUntil(async () => {
    const request = { run_id: "filtered", types: ["aaa.llm.delta"] };
    return (await callRpc("ReadEvents", request)).events.length > 0;
  });
  reply.finish("content_filter");
  for (const prepare of [() => {}, () => page.reload()]) {
    await prepare();
    await page.locator(".reply .error", { hasText: "ContentFiltered" }).waitFor();
    assert.doesNotMatch(await page.locator(".conversation").textContent(), /Forbidden/);
  }

  // The server makes each fork, but two responses are lost.
  const loseResponse = (route) => route.fetch().then(() => route.abort());
  await page.route("**/v1/ForkRun", loseResponse, { times: 2 });
  await getButton(page, "Fork").click();
  await waitForText(page.getByRole("dialog"), "aaa.llm.requested");
  await page.getByLabel("Model").fill("demo/reserve");
  for (let attempt = 0; attempt < 2; attempt++) {
    await Promise.all([page.waitForEvent("requestfailed"), page.keyboard.press("Enter")]);
    await page.getByRole("dialog").getByText("may or may not have taken effect").waitFor();
  }
  await page.getByLabel("Model").fill("demo/substitute");
  await page.keyboard.press("Enter");
  await waitForText(page, "The substitute answers.");
  await waitForStatus(page, "Success");
  assert.equal((await callRpc("ListRuns", {})).runs.length, 3);
});

testInBrowser("a reply keeps its selection and its buttons while it streams", async (page) => {
  await server.startRun("selected", STREAMING_AGENT, INPUT);
  await page.goto("/#/runs/selected");
  const [reply, item] = [await model.waitForRequest(), page.locator(".reply")];
  reply.sendReasoning("The task is a story.");
  reply.sendText("Once upon");
  await item.getByText("Once upon").dblclick({ position: { x: 10, y: 10 } });
  reply.sendText(" a time");
  await waitForText(item, "Once upon a time");
  assert.equal(await page.evaluate(() => String(getSelection())), "Once");

  await getButton(item, "Show its events").hover();
  await page.mouse.down();
  reply.sendText(", there was");
  await waitForText(item, "Once upon a time, there was");
  await page.mouse.up();
  await page.getByLabel("Inspector", { exact: true }).waitFor();

  await item.getByText("Reasoning", { exact: true }).click();
  await item.getByText("Once upon").dblclick({ position: { x: 10, y: 10 } });
  reply.finish();
  await page.locator(".outcome").waitFor();
  assert.equal(await page.evaluate(() => String(getSelection())), "Once");
  await waitForText(item, "The task is a story.");
});

testInBrowser("a run that is cancelled in a backoff shows no further attempt", async (page) => {
  await server.startRun("backoff", STREAMING_AGENT, INPUT);
  (await model.waitForRequest()).reject(50);
  await page.goto("/#/runs/backoff");
  await waitForText(page.locator(".waits"), "the next attempt at mock/one");
  await cancelRun(page);
  await page.locator(".outcome").waitFor();
  assert.deepEqual(await listSpanLabels(page), ["mock/one failed", "mock/one cancelled · backoff"]);
  const { events } = await server.callRpc("ReadEvents", { run_id: "backoff" });
  const failure = events.find(({ type }) => type === "runlog.llm.attempt_failed");
  const waitMs = Date.parse(events.at(-1).time) - Date.parse(failure.time);
  const [amount, unit] = (await page.locator("#Waterfall-1 .number").textContent()).split(" ");
  assert.ok(Math.abs(Number(amount) * (unit === "s" ? 1000 : 1) - waitMs) <= 50);
});

testInBrowser("a cancelled map is cancelled, and its page gets every event", async (page) => {
  const { buildUrl, callRpc, startRun } = createTenant("cancelled-map");
  await startRun("map", buildMapAgent(300, { agent: WAITING_AGENT, on_error: "continue" }));
  await page.goto(buildUrl("/runs/map"));
  await waitForText(page.locator(".waits"), "300 children");
  await cancelRun(page);
  await waitForNodeState(page, "each", "cancelled");
  await waitForText(page.locator(".node"), "0 of 300, 300 cancelled");
  await waitUntil(async () => (await callRpc("ListRuns", { status: "running" })).runs.length === 0);
  await page.keyboard.press("3");
  await page.getByRole("searchbox").fill("aaa.child.completed");
  await page.getByText(/^300 of \d+$/).waitFor();
});

testInBrowser("a map lists its items, and a retry repeats the failed one", async (page) => {
  const node = { tool: "check_item", args: { item: "${item}" }, on_error: "continue" };
  await server.startRun("partial", buildMapAgent(3, node), {});
  await page.goto("/#/runs/partial");
  await waitForStatus(page, "Success, 1 item failed");
  await waitForNodeState(page, "each", "partial");
  for (const key of ["j", "Enter"]) await page.keyboard.press(key);
  await page.getByLabel("Item state").selectOption({ label: "Failed (1)" });
  const items = page.getByRole("listbox", { name: "Items" });
  assert.equal(await items.getByRole("option").count(), 1);
  await items.press("ArrowDown");
  await page.getByRole("heading", { name: "each[1]" }).waitFor();
  await assertAccessible(page, "map-items");

  await page.keyboard.press("r");
  await getButton(page, "Start the retry").click();
  await page.locator('.metadata [data-id="Retry of"]').getByRole("link").click();
  await page.locator('.metadata [data-id="Retried as"]').waitFor();
  assert.equal(await getButton(page, "Retry").count(), 0);
});

testInBrowser("an imported run is paused, and a failed turn has its reason", async (page) => {
  await server.startRun("imported", WAITING_AGENT, {});
  const body = await server.runCommand("export", "imported", "--whole", "--server", server.url);
  await server.callRpc("EraseRun", { run_id: "imported", force: true, delete: true });
  const headers = { "content-type": "application/octet-stream" };
  await (await fetch(`${server.url}/v1/ImportRuns`, { method: "POST", headers, body })).text();
  await page.goto("/#/runs?agent=order");
  await waitForText(page.getByRole("row", { name: /^imported/ }), "Paused by an import");
  await page.getByRole("link", { name: "imported" }).click();
  await waitForStatus(page, "Paused by an import");
  await waitForText(page.locator(".waits"), "runlog import FILE --resume");

  const definition = JSON.stringify(STREAMING_AGENT);
  await server.callRpc("CreateSession", { session_id: "refused", definition });
  const turn = fetch(`${server.url}/v1/SendMessage`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ session_id: "refused", text: "Write it." }),
  });
  (await model.waitForRequest()).finish("content_filter");
  await (await turn).text();
  await page.goto("/#/runs/refused");
  const message = page.locator(".item", { hasText: "Assistant" });
  await waitForText(message, "Failed");
  await message.getByText("ContentFiltered").waitFor();
});

testInBrowser(
  "a run is paused and resumed, and its budget is raised, by keyboard",
  async (page) => {
    const budget = { max_steps: 2, on_exhausted: "pause" };
    const agent = { name: "checker", model: "demo/checker", tools: ["check_item"], budget };
    await server.startRun("exhausted", agent, INPUT);
    await page.goto("/#/runs/exhausted");
    await waitForStatus(page, "Paused by its budget");
    await waitForText(page.locator(".waits"), "a higher budget");
    await page.keyboard.press("b");
    await page.keyboard.type("9");
    await assertAccessible(page, "budget");
    await page.keyboard.press("Enter");
    await waitForText(page, "The budget was changed.");
    await waitForText(page.locator(".reply"), "All is checked.");

    await server.startRun("parent", buildMapAgent(1, { agent: WAITING_AGENT }), {});
    await page.goto("/#/runs/parent");
    await waitForText(page.locator(".waits"), "1 child");
    await page.keyboard.press("p");
    await waitForStatus(page, "Paused");
    await page.locator(".item a").click();
    await waitForText(page.locator(".waits"), "an operator to end the pause of parent");
    assert.equal(await getButton(page, "Resume").count(), 0);
    await page.locator(".waits a").click();
    await getButton(page, "Resume").press("Enter");
    await waitForStatus(page, "Running");
    await waitForText(page, "The run was resumed.");
  },
);

testInBrowser("a question is answered, and a call that is cut off is unknown", async (page) => {
  const nodes = [
    { id: "ask", tool: "ask_user", args: { question: "Which bank?", choices: ["North"] } },
    { id: "send", after: ["ask"], tool: "slow_transfer" },
  ];
  const { buildUrl, startRun } = createTenant("cut-off");
  await startRun("cut-off", { name: "transfer", algorithm: "workflow", ask_user: true, nodes });
  await page.goto(buildUrl("/runs/cut-off"));
  await waitForText(page, "Needs an answer");
  await getButton(page, "North").click();
  await waitForNodeState(page, "send", "running");
  await cancelRun(page);
  await waitForNodeState(page, "send", "outcome_unknown");
  await page.getByRole("link", { name: "Resolve it in the inbox" }).waitFor();
});

testInBrowser("a step of a durable function shows each attempt", async (page) => {
  const { buildUrl, callRpc, startRun } = createTenant("steps");
  const groups = [{ name: "aaa.algo.onboard", types: ["aaa.run.started"] }];
  const acquireTask = (worker_id, wait_ms) =>
    callRpc("AcquireTask", { hello: { worker_id, groups }, wait_ms });
  let taskCount = 0;
  const completeNextTask = async (result) => {
    const { task } = await acquireTask(`worker-${taskCount++}`, 60_000);
    await callRpc("CompleteTask", { result: { lease: task.lease, ...result } });
  };
  await acquireTask("first", 1);
  await startRun("onboard", { name: "onboard", algorithm: "external" });
  const step = { at_least_once: true };
  const data = { call_id: "step-0", name: "create_account", arguments: {}, step };
  await completeNextTask({ handled: { events: [{ type: "aaa.tool.requested", data }] } });
  await completeNextTask({ failure: { type: "Offline", message: "no route", retryable: true } });
  await completeNextTask({ step: { value: "account-7" } });
  await page.goto(buildUrl("/runs/onboard"));
  const item = page.locator(".item.call", { hasText: "create_account" });
  for (const text of ["step · 2 attempts", "account-7", "Attempt 1 failed: no route"]) {
    await waitForText(item, text);
  }
  const labels = await listSpanLabels(page);
  assert.match(labels.join("\n"), /create_account failed.*\n.*backoff\n.*attempt 2/);
});
