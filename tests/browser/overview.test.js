// The overview's spend, outcomes, latency and rate limits.

import assert from "node:assert/strict";

import { addFixtures, assertAccessible, testInBrowser, waitForText } from "./harness.js";
import { createTenant } from "./tenant.js";

/** A reply costs ten cents. */
const USAGE = { prompt_tokens: 100, completion_tokens: 0 };
const PRICES = { price_in_per_mtok: 1000, price_out_per_mtok: 0 };

addFixtures({
  providers: {
    metered: {
      api: "scripted",
      script: "replies.yaml",
      models: { large: PRICES, scarce: { ...PRICES, requests_per_min: 1 } },
    },
  },
  replies: ["large", "scarce"].map((model) => ({ model, text: "Done.", usage: USAGE })),
});

const listRows = (page, name) =>
  page
    .getByRole("table", { name, exact: true })
    .locator("tbody tr")
    .evaluateAll((rows) => rows.map(({ cells }) => [...cells].map((cell) => cell.textContent)));

testInBrowser("the overview sums spend and outcomes, and shows a limit's use", async (page) => {
  const { buildUrl, callRpc, startRun, waitForRun } = createTenant("overview");
  await page.goto(buildUrl("/overview"));
  await waitForText(page, "No run ended in this period.");
  const input = { task: "Go." };
  const users = ["ann", "ann", "bob", "cai", "dee", "eli", "fay"];
  for (const [index, user] of users.entries()) {
    await startRun(`run-${index}`, { name: "support", model: "metered/large" }, { input, user });
    await waitForRun(`run-${index}`);
  }
  await startRun("admitted", { name: "research", model: "metered/scarce" }, { input });
  await waitForRun("admitted");
  await startRun("limited", { name: "research", model: "metered/scarce" }, { input });
  await callRpc("CompleteRun", { run_id: "limited", outcome: { kind: "failed" } });

  await page.getByLabel("Spend by").selectOption("model");
  await waitForText(page.locator(".totals"), "$0.80");
  await waitForText(page.locator(".totals"), "88.8%");
  await page.getByRole("row", { name: /metered\/scarce.*At its limit.*1 of 1/ }).waitFor();
  assert.deepEqual(await listRows(page, "Cost by model"), [
    ["metered/large", "$0.70", "700", "7"],
    ["metered/scarce", "$0.10", "100", "1"],
  ]);
  const [supportRow, researchRow] = await listRows(page, "Outcomes by agent");
  assert.deepEqual(supportRow.slice(0, 4), ["support", "7", "100%", "0"]);
  assert.deepEqual(researchRow.slice(0, 4), ["research", "2", "50%", "1"]);
  assert.match(supportRow[4], /^[\d.]+ m?s$/);

  await page.getByLabel("Spend by").selectOption("user");
  await page.getByLabel("Spend in").selectOption("tokens");
  await page.reload();
  await waitForText(page, "Tokens by user");
  await page.locator(".chart", { hasText: "Tokens by user" }).locator("summary").press("Enter");
  const days = await listRows(page, "Tokens by user by day");
  const columnSums = [1, 2, 3, 4, 5, 6].map((index) =>
    days.reduce((sum, cells) => sum + Number(cells[index]), 0),
  );
  // The last column has the sixth user, and the run without one.
  assert.deepEqual(columnSums, [200, 100, 100, 100, 100, 200]);
  await assertAccessible(page, "overview");

  await page
    .getByRole("row", { name: /^research/ })
    .getByRole("link", { name: "1" })
    .click();
  await page.getByRole("row", { name: /^limited Failed/ }).waitFor();
});
