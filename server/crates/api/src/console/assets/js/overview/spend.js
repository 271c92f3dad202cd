// Spend by day, and by agent, model or user.

import { formatCount, formatMoney, toSentenceCase } from "../format.js";
import { buildHref } from "../routes.js";
import { h } from "../ui/dom.js";
import { createChart, createSwatch } from "./chart.js";
import { createRanking, fetchSums, renderTotal, sumAmounts } from "./sections.js";

/** @import { UsageRow } from "../types.js" */

/** @typedef {"agent" | "model" | "user"} Dimension */

/** The groups with the most spend have a colour each, and the others share one. */
const COLORS = ["model", "tool", "child", "amber", "danger"];
const EMPTY_KEY_LABELS = { agent: "No agent", model: "Tool calls", user: "No user" };

/**
 * Returns the daily spend of at least the groups `keys`.
 * @param {Dimension} dimension
 * @param {string[]} keys
 * @param {string[]} days
 * @param {AbortSignal} signal
 */
async function fetchDailySpend(dimension, keys, days, signal) {
  // A tenant may have too many users to read each one's days.
  const users = dimension === "user" ? keys : [""];
  const by = [dimension, "day"];
  const rows = users.map((user) => fetchSums("ListUsage", days, { by, user }, signal));
  return (await Promise.all(rows)).flat();
}

/**
 * @param {Dimension} dimension
 * @param {"cost" | "tokens"} metric
 */
export function createSpendSection(dimension, metric) {
  const title = `${toSentenceCase(metric)} by ${dimension}`;
  const emptyText =
    metric === "cost"
      ? "No cost in this period. A model without a price has only tokens."
      : "No tokens in this period.";
  const chart = createChart(title, true, emptyText);
  const ranking = createRanking(title, [toSentenceCase(dimension), ">Cost", ">Tokens", ">Steps"]);
  const getKey = (/** @type {UsageRow} */ row) => row[dimension] ?? "";

  /**
   * @param {UsageRow} row
   * @param {string} color
   */
  function renderRow(row, color) {
    const key = getKey(row);
    const href = buildHref("/runs", { [dimension]: key, children: "1" });
    const name = key && dimension !== "model" ? h("a", { href }, key) : key;
    const amounts = [formatMoney(row.cost), formatCount(row.tokens), formatCount(row.steps)];
    return h(
      "tr",
      { "data-id": key },
      h("td.name.wide", createSwatch(color), name || h("span.muted", EMPTY_KEY_LABELS[dimension])),
      ...amounts.map((text) => h("td.number", text)),
    );
  }

  /**
   * Returns the totals of the period.
   * @param {string[]} days
   * @param {AbortSignal} signal
   */
  async function load(days, signal) {
    const [groups, dailyTotals] = await Promise.all(
      [dimension, "day"].map((key) => fetchSums("ListUsage", days, { by: [key] }, signal)),
    );
    groups.sort((a, b) => b[metric] - a[metric] || b.tokens - a.tokens);
    const groupsWithSpend = groups.filter((row) => row[metric] > 0);
    const keys = groupsWithSpend.map(getKey).filter(Boolean).slice(0, COLORS.length);
    const dailyRows = Map.groupBy(await fetchDailySpend(dimension, keys, days, signal), getKey);
    const listValues = (/** @type {UsageRow[]} */ rows = []) =>
      days.map((day) => rows.find((row) => row.day === day)?.[metric] ?? 0);
    const series = keys.map((label, index) => ({
      label,
      color: COLORS[index],
      values: listValues(dailyRows.get(label)),
    }));
    if (groupsWithSpend.length > keys.length) {
      const values = listValues(dailyTotals).map((total, index) => {
        const remainder = total - sumAmounts(series.map((other) => other.values[index]));
        // Money is exact to a nano-dollar, and the rest is a rounding error.
        return Math.max(0, Number(remainder.toFixed(9)));
      });
      series.push({ label: "Others", color: "muted", values });
    }
    chart.show(days, series, metric === "cost" ? formatMoney : formatCount);
    ranking.show(groups, (row) => renderRow(row, COLORS[keys.indexOf(getKey(row))] ?? "muted"));
    const cost = Number(sumAmounts(dailyTotals.map((row) => row.cost)).toFixed(9));
    return [
      renderTotal("Cost", formatMoney(cost)),
      renderTotal("Tokens", formatCount(sumAmounts(dailyTotals.map((row) => row.tokens)))),
    ];
  }
  return { element: h("div.overview-row", chart.element, ranking.element), load };
}
