// The outcomes and the latency of root runs and turns, by day and by agent.

import { formatCount, formatDuration, toSentenceCase } from "../format.js";
import { buildHref } from "../routes.js";
import { h } from "../ui/dom.js";
import { createChart } from "./chart.js";
import { createRanking, fetchSums, renderTotal, sumAmounts } from "./sections.js";

/** @import { OutcomeRow } from "../types.js" */

const COLORS_BY_OUTCOME = {
  success: "success",
  failed: "danger",
  timeout: "amber",
  budget_exceeded: "child",
  blocked: "model",
  no_solution: "tool",
  invalid_input: "text",
  cancelled: "muted",
};
const HEADINGS = ["Agent", ">Ended", ">Succeeded", ">Failed", ">Median", ">p95", ">p99"];

/** @param {OutcomeRow | undefined} row */
function countRuns(row) {
  return sumAmounts(Object.values(row?.runs ?? {}));
}

/**
 * It rounds down, so that only a row without a failure has 100%.
 * @param {OutcomeRow | undefined} row
 */
function formatSuccessRate(row) {
  return row ? `${Math.floor((1000 * (row.runs.success ?? 0)) / countRuns(row)) / 10}%` : "–";
}

/** @param {OutcomeRow | undefined} row */
function formatLatency(row) {
  const { p50_ms, p95_ms, p99_ms } = row?.latency ?? {};
  return [p50_ms, p95_ms, p99_ms].map((ms) => (ms === undefined ? "–" : formatDuration(ms)));
}

/** @param {OutcomeRow} row */
function renderAgentRow(row) {
  const { agent = "", runs } = row;
  const buildListHref = (status = "") => buildHref("/runs", { agent, status, children: "1" });
  const failures =
    runs.failed && h("a", { href: buildListHref("failed") }, formatCount(runs.failed));
  const cells = [formatCount(countRuns(row)), formatSuccessRate(row), failures || "0"];
  return h(
    "tr",
    { "data-id": agent },
    h("td.name.wide", h("a", { href: buildListHref() }, agent)),
    ...[...cells, ...formatLatency(row)].map((content) => h("td.number", content)),
  );
}

export function createOutcomeSection() {
  const outcomeChart = createChart("Outcomes", true, "No run ended in this period.");
  const latencyChart = createChart("Latency of successful runs", false, "No latency to show.");
  const ranking = createRanking("Outcomes by agent", HEADINGS);

  /**
   * Returns the totals of the period.
   * @param {string[]} days
   * @param {AbortSignal} signal
   */
  async function load(days, signal) {
    const [[total], dailyRows, agentRows] = await Promise.all(
      [[], ["day"], ["agent"]].map((by) => fetchSums("ListOutcomes", days, { by }, signal)),
    );
    const rows = days.map((day) => dailyRows.find((row) => row.day === day));
    const outcomeSeries = Object.entries(COLORS_BY_OUTCOME)
      .filter(([kind]) => rows.some((row) => row?.runs[kind]))
      .map(([kind, color]) => ({
        label: toSentenceCase(kind),
        color,
        values: rows.map((row) => row?.runs[kind] ?? 0),
      }));
    const latencySeries = [
      { label: "p95", color: "amber", values: rows.map((row) => row?.latency?.p95_ms) },
      { label: "Median", color: "model", values: rows.map((row) => row?.latency?.p50_ms) },
    ];
    outcomeChart.show(days, outcomeSeries, formatCount);
    latencyChart.show(days, latencySeries, formatDuration);
    agentRows.sort((a, b) => countRuns(b) - countRuns(a));
    ranking.show(agentRows, renderAgentRow);
    const [median, p95] = formatLatency(total);
    return [
      renderTotal("Runs ended", formatCount(countRuns(total))),
      renderTotal("Succeeded", formatSuccessRate(total)),
      renderTotal("Median latency", median),
      renderTotal("p95 latency", p95),
    ];
  }
  const charts = h("div.overview-row", outcomeChart.element, latencyChart.element);
  return { element: h("div.overview", charts, ranking.element), load };
}
