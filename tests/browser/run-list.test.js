// The run list: its filters, its pages, and bulk operations.

import assert from "node:assert/strict";

import { assertAccessible, getButton, testInBrowser, waitForText } from "./harness.js";
import { buildMapAgent, WAITING_AGENT } from "./run-agents.js";
import { waitForStatus } from "./run-page.js";
import { createTenant, waitUntil } from "./tenant.js";

/** Waits until the list has exactly the runs `expectedIds`, in any order. */
function waitForRunIds(page, expectedIds) {
  return waitUntil(async () => {
    const links = page.locator('.polling-view[data-state="current"] td.name > [data-row]');
    return String((await links.allTextContents()).sort()) === String(expectedIds.toSorted());
  });
}

async function setFilter(page, label, value) {
  await page.getByLabel(label, { exact: true }).fill(value);
  await page.getByLabel(label, { exact: true }).blur();
}

testInBrowser("the list has roots by default, and keeps its page after Back", async (page) => {
  const { buildUrl, startRun, waitForRun } = createTenant("pages");
  const agent = { ...WAITING_AGENT, initial: "closed", transitions: {} };
  await startRun("many", buildMapAgent(160, { agent }));
  await waitForRun("many");
  await page.goto(buildUrl("/runs"));
  await waitForRunIds(page, ["many"]);
  await page.getByLabel("Include children and turns").check();
  await waitForText(page, "Page 1: 50 runs");
  await getButton(page, "Older").focus();
  const idsByPage = {};
  for (const status of ["Page 2: 50 runs", "Page 3: 50 runs", "Page 4: 11 runs"]) {
    await page.keyboard.press("Enter");
    await waitForText(page, status);
    idsByPage[status] = await page.locator("td.name > [data-row]").allTextContents();
  }
  for (const key of ["j", "Enter"]) await page.keyboard.press(key);
  await waitForStatus(page, "Success");
  await page.goBack();
  await waitForText(page, "Page 4: 11 runs");
  await getButton(page, "Newer").click();
  await waitForText(page, "Page 3: 50 runs");
  await page.reload();
  await waitForRunIds(page, idsByPage["Page 3: 50 runs"]);
});

testInBrowser("runs are found by label, error, start time and id", async (page) => {
  const { buildUrl, callRpc, startRun } = createTenant("search");
  const longId = "0123456789abcdef".repeat(4);
  await startRun(longId, WAITING_AGENT, { labels: { order: "A1", batch: "north, east" } });
  await startRun("second", WAITING_AGENT, { labels: { batch: "north, east" }, user: "ann" });
  await startRun("broken", WAITING_AGENT);
  const outcome = { kind: "failed", reason: "AuthError: the key has expired" };
  await callRpc("CompleteRun", { run_id: "broken", outcome });
  await page.goto(buildUrl("/runs"));
  await waitForRunIds(page, [longId, "second", "broken"]);
  await assertAccessible(page, "runs");

  await setFilter(page, "Labels", "batch=north, east");
  await waitForRunIds(page, [longId, "second"]);
  await setFilter(page, "Labels", "batch=north, east, order=A1");
  await waitForRunIds(page, [longId]);
  await setFilter(page, "Labels", "order");
  await waitForText(page, "The label “order” must have the form key=value.");
  await setFilter(page, "Labels", "");
  await setFilter(page, "Error type", "AuthError");
  await waitForRunIds(page, ["broken"]);

  await page.getByLabel("Started").selectOption("range");
  await setFilter(page, "From", "2020-01-01T00:00");
  await setFilter(page, "Before", "2020-02-01T00:00");
  await page.reload();
  await waitForText(page, "No runs match");
  await setFilter(page, "Before", "2999-01-01T00:00");
  await waitForRunIds(page, ["broken"]);
  await page.getByLabel("Status").selectOption("success");
  await getButton(page, "Clear the filters").click();
  await waitForRunIds(page, [longId, "second", "broken"]);

  await page.getByLabel("Run id").fill(longId);
  await page.keyboard.press("Enter");
  await waitForText(page.locator(".waits"), "a signal or a message");
  await assertAccessible(page, "long-id");
});

testInBrowser(
  "a bulk operation shows its count first, and affects only those runs",
  async (page) => {
    const { buildUrl, callRpc, startRun } = createTenant("bulk");
    const startLabelledRun = (id, batch) => startRun(id, WAITING_AGENT, { labels: { batch } });
    const listIds = async (status) =>
      (await callRpc("ListRuns", { status })).runs.map(({ run_id }) => run_id).sort();
    for (const id of ["a", "b", "c"]) await startLabelledRun(id, "january");
    await startLabelledRun("other", "february");
    await page.goto(buildUrl("/runs?label=batch%3Djanuary"));
    await getButton(page, "Resume").click();
    await waitForText(page, "No matching run can be resumed.");

    await getButton(page, "Cancel").click();
    await getButton(page, "Cancel 3 runs").waitFor();
    assert.deepEqual(await listIds("cancelled"), []);
    await startLabelledRun("late", "january");
    await getButton(page, "Cancel 3 runs").click();
    await waitForText(page, "3 runs cancelled");
    assert.deepEqual(await listIds("cancelled"), ["a", "b", "c"]);

    for (const [action, runCount, pastTense] of [
      ["Pause", "1 run", "paused"],
      ["Resume", "1 run", "resumed"],
      ["Retry", "3 runs", "retried"],
    ]) {
      if (action === "Retry") await page.getByLabel("Status").selectOption("cancelled");
      await getButton(page, action).click();
      await getButton(page, `${action} ${runCount}`).click();
      await waitForText(page, `${runCount} ${pastTense}`);
    }
    assert.equal((await listIds("running")).length, 5);
    await page.reload();
    await waitForText(page, "3 runs retried");
  },
);
