// The list of runs.

import { callRpc } from "../api.js";
import {
  formatCount,
  formatQuantity,
  formatDuration,
  formatMoney,
  getRunDurationMs,
} from "../format.js";
import { updateQuery, buildRunHref } from "../routes.js";
import { createRunStatusBadge } from "../run/status.js";
import { createBulkControls, createOperationList } from "../runs/bulk.js";
import { buildRunFilter, createFilterForm } from "../runs/filters.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createEmptyState, createPollingView } from "../ui/notices.js";
import {
  createPageHeading,
  createRelativeTime,
  createRunLink,
  createTable,
} from "../ui/widgets.js";

/** @import { Run, RunFilter, PageContext } from "../types.js" */

const PAGE_SIZE = 50;
const MAX_REQUEST_PAGE_SIZE = 500;
/** A search with selective filters stops after this many requests, until the user continues it. */
const MAX_REQUESTS = 20;
/** Joins the page tokens in the route's query. No token contains it. */
const TOKEN_SEPARATOR = ".";
const HEADINGS = [
  "Run",
  "Status",
  "Agent",
  "User",
  "Started",
  ">Duration",
  ">Steps",
  ">Tokens",
  ">Cost",
];

/**
 * The server may return short pages, so this requests more until it has `PAGE_SIZE` runs.
 * @param {RunFilter} filter
 * @param {string} page_token
 * @param {AbortSignal} signal
 */
async function findRuns(filter, page_token, signal) {
  /** @type {Run[]} */
  const runs = [];
  let [page_size, scannedCount] = [PAGE_SIZE, 0];
  for (let requestCount = 0; requestCount < MAX_REQUESTS; requestCount++) {
    const page = await callRpc("ListRuns", { ...filter, page_size, page_token }, signal);
    runs.push(...page.runs);
    scannedCount += page_size;
    page_token = page.next_page_token;
    if (!page_token || runs.length >= PAGE_SIZE) break;
    page_size = Math.min(
      MAX_REQUEST_PAGE_SIZE,
      Math.ceil(((PAGE_SIZE - runs.length) * scannedCount) / runs.length),
    );
  }
  return { runs, nextToken: page_token };
}

/**
 * @param {string} label
 * @param {string} relation
 * @param {string} runId
 */
function renderRelationTag(label, relation, runId) {
  const attributes = { href: buildRunHref(runId), title: `Open ${relation}, ${runId}` };
  return runId && h("a.tag", attributes, label);
}

/** @param {Run} run */
function renderRunRow(run) {
  const { run_id, ledger, error_type } = run;
  const labels = Object.entries(run.labels).map((pair) => pair.join("="));
  return h(
    "tr.linked",
    { "data-id": run_id },
    h(
      "td.name",
      createRunLink(run_id, { "data-row": true, title: [run_id, ...labels].join("\n") }),
      renderRelationTag("child", "its parent", run.parent_run_id),
      renderRelationTag("retried", "its retry", run.retried_by),
    ),
    h("td", createRunStatusBadge(run), error_type && h("span.muted.error-type", error_type)),
    h("td", run.agent),
    h("td.muted", run.user),
    h("td.muted", createRelativeTime(run.started_at)),
    ...[
      formatDuration(getRunDurationMs(run)),
      formatCount(ledger.steps),
      formatCount(ledger.tokens),
      formatMoney(ledger.cost),
    ].map((text) => h("td.number", text)),
  );
}

/**
 * @param {Record<string, string>} filterValues
 * @param {boolean} isFirstPage
 * @param {boolean} hasMore
 */
function renderEmptyList({ children, ...filterValues }, isFirstPage, hasMore) {
  if (hasMore)
    return createEmptyState("search", "No match so far", "Older runs have not been searched yet.");
  if (!isFirstPage) return createEmptyState("search", "No older runs", "This is the last page.");
  if (Object.values(filterValues).some(Boolean))
    return createEmptyState(
      "search",
      "No runs match",
      `Each filter matches a whole value.${children ? "" : " Children and turns are not included."}`,
      h("button", { type: "reset", form: "filters" }, "Clear the filters"),
    );
  const command = h("pre", `runlog run AGENT "Your task" --server ${location.origin}`);
  return createEmptyState(
    "runs",
    "No runs yet",
    "Start one, and it appears here as it happens.",
    command,
  );
}

function createRunIdForm() {
  const id = h("input", {
    placeholder: "Open a run by its id",
    "aria-label": "Run id",
    required: true,
    pattern: ".*\\S.*",
  });
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = buildRunHref(id.value.trim());
  };
  return h("form.actions", { onsubmit }, id);
}

/**
 * The pager outlasts the pages, so that its buttons keep the focus.
 * @param {(tokens: string[]) => void} showPage
 */
function createPager(showPage) {
  /** @type {{newer?: string[], older?: string[]}} */
  let targets = {};
  const [newer, older] = /** @type {const} */ ([
    ["newer", "Newer", "["],
    ["older", "Older", "]"],
  ]).map(([name, label, key]) =>
    h(
      "button",
      { "data-key": key, onclick: () => targets[name] && showPage(targets[name]) },
      label,
    ),
  );
  const status = h("span.muted", { role: "status" });
  const element = h("div.pager", { hidden: true }, status, h("div.actions", newer, older));

  /**
   * @param {string[]} tokens
   * @param {{runs: Run[], nextToken: string}} [page] Absent while it loads.
   */
  function update(tokens, page) {
    targets = {
      newer: tokens.length > 0 ? tokens.slice(0, -1) : undefined,
      older: page?.nextToken ? [...tokens, page.nextToken] : undefined,
    };
    [newer.ariaDisabled, older.ariaDisabled] = [String(!targets.newer), String(!targets.older)];
    element.hidden = !targets.newer && !targets.older && (page !== undefined || element.hidden);
    const runCount = page ? `: ${formatQuantity(page.runs.length, "run")}` : "";
    const text = `Page ${tokens.length + 1}${runCount}`;
    if (status.textContent !== text) status.textContent = text;
  }
  return { element, update };
}

/** @param {PageContext} context */
export function renderRunsPage(context) {
  const { caller, query, signal } = context;
  const isAdmin = caller.scopes.includes("admin");
  const filterForm = createFilterForm(context, () => showPage([]));
  const bulkControls = createBulkControls(() => buildRunFilter(filterForm.getValues()), signal);
  const [operationList, pager, results] = [createOperationList(), createPager(showPage), h("div")];
  let pageController = new AbortController();

  /** @param {string[]} tokens The page tokens from the second page to the one to show. */
  function showPage(tokens) {
    pageController.abort();
    pageController = new AbortController();
    const pageSignal = AbortSignal.any([signal, pageController.signal]);
    const filterValues = filterForm.getValues();
    updateQuery({ ...filterValues, page: tokens.join(TOKEN_SEPARATOR) });
    bulkControls.selectStatus(filterValues.status);
    pager.update(tokens);
    const [body, emptyState] = [h("tbody"), h("div")];
    const list = createTable("Runs", HEADINGS, body);
    const loadRuns = async () => {
      const [page] = await Promise.all([
        findRuns(buildRunFilter(filterValues), tokens.at(-1) ?? "", pageSignal),
        isAdmin && operationList.load(pageSignal),
      ]);
      if (pageSignal.aborted) return;
      list.hidden = page.runs.length === 0;
      reconcileChildren(body, page.runs.map(renderRunRow));
      reconcileChildren(
        emptyState,
        list.hidden ? [renderEmptyList(filterValues, tokens.length === 0, !!page.nextToken)] : [],
      );
      pager.update(tokens, page);
    };
    const content = h("div.run-list", operationList.element, list, emptyState);
    results.replaceChildren(createPollingView(content, pageSignal, loadRuns));
  }

  showPage(query.get("page")?.split(TOKEN_SEPARATOR) ?? []);
  return h(
    "div.page",
    createPageHeading("Runs", createRunIdForm()),
    h("div.run-toolbar", filterForm.element, isAdmin && bulkControls.element),
    results,
    pager.element,
  );
}
