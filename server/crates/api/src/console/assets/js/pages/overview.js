// Spend, outcomes, latency and rate limits. Each comes from the server's sums, and not from runs.

import { createOutcomeSection } from "../overview/outcomes.js";
import { createRateLimitSection } from "../overview/rate-limits.js";
import { createSpendSection } from "../overview/spend.js";
import { updateQuery } from "../routes.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createPollingView } from "../ui/notices.js";
import { createPageHeading, createSelect } from "../ui/widgets.js";

/** @import { PageContext } from "../types.js" */

const POLL_INTERVAL_MS = 5000;
const DAY_MS = 86_400_000;

/**
 * The last `dayCount` UTC dates, up to today.
 * @param {number} dayCount
 */
function listDays(dayCount) {
  return Array.from({ length: dayCount }, (_, index) =>
    new Date(Date.now() - (dayCount - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
}

/**
 * @param {PageContext["caller"]} caller
 * @param {Record<string, string>} settings
 * @param {AbortSignal} signal
 */
function createReport(caller, { days: dayCount, by, metric }, signal) {
  const spend = createSpendSection(
    by === "model" || by === "user" ? by : "agent",
    metric === "tokens" ? metric : "cost",
  );
  const outcomes = caller.user ? undefined : createOutcomeSection();
  const canReadLimits = caller.any_tenant && caller.scopes.includes("admin");
  const rateLimits = canReadLimits ? createRateLimitSection() : undefined;
  const totals = h("dl.totals");
  const content = h(
    "div.overview",
    totals,
    spend.element,
    outcomes?.element ?? h("p.muted", "Outcomes and latency need a credential for a whole tenant."),
    rateLimits?.element ?? h("p.muted", "Rate limits need the scope “admin” for all tenants."),
  );
  const load = async () => {
    const days = listDays(Number(dayCount));
    const [spendTotals, outcomeTotals = []] = await Promise.all([
      spend.load(days, signal),
      outcomes?.load(days, signal),
      rateLimits?.load(signal),
    ]);
    reconcileChildren(totals, [...spendTotals, ...outcomeTotals]);
  };
  return createPollingView(content, signal, load, POLL_INTERVAL_MS);
}

/** @param {PageContext} context */
export function renderOverviewPage({ caller, query, signal }) {
  const selects = [
    createSelect("days", "Period", [
      ["7", "7 days"],
      ["30", "30 days"],
      ["90", "90 days"],
    ]),
    createSelect("metric", "Spend in", [
      ["cost", "Cost"],
      ["tokens", "Tokens"],
    ]),
    createSelect("by", "Spend by", [
      ["agent", "By agent"],
      ["model", "By model"],
      ["user", "By user"],
    ]),
  ];
  for (const select of selects) {
    select.value = query.get(select.name) ?? "";
    select.selectedIndex = Math.max(0, select.selectedIndex);
  }
  const report = h("div");
  let reportController = new AbortController();
  const showReport = () => {
    reportController.abort();
    reportController = new AbortController();
    const settings = Object.fromEntries(selects.map(({ name, value }) => [name, value]));
    updateQuery(settings);
    report.replaceChildren(
      createReport(caller, settings, AbortSignal.any([signal, reportController.signal])),
    );
  };
  showReport();
  const filters = h("div.filters", { onchange: showReport }, ...selects);
  return h("div.page", createPageHeading("Overview", filters), report);
}
