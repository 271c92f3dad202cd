// Pauses, resumes, retries or cancels every run that matches the filters.

import { callRpc, fetchAllPages } from "../api.js";
import { formatCount, formatQuantity, toSentenceCase } from "../format.js";
import { generateId } from "../ids.js";
import { sleep } from "../schedule.js";
import { Action } from "../ui/action.js";
import { createField, openDialog } from "../ui/dialog.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createRelativeTime, createRunLink, createStatusBadge } from "../ui/widgets.js";

/** @import { BulkOperation, RunFilter } from "../types.js" */

const COUNT_POLL_INTERVAL_MS = 200;
const MAX_EXAMPLE_RUNS = 5;
const MAX_ENDED_OPERATIONS = 3;
const OPEN_STATUSES = ["running", "paused", "paused_by_budget"];
/** With this as `until`, a filter is never empty, which the server would reject. */
const END_OF_TIME = "9999-01-01T00:00:00Z";

/** @type {Record<string, {pastTense: string, effect: string}>} */
const ACTIONS = {
  pause: {
    pastTense: "paused",
    effect: "Each run and its descendants start no more calls. Attempts in flight finish.",
  },
  resume: { pastTense: "resumed", effect: "The waiting calls of each run start." },
  retry: {
    pastTense: "retried",
    effect:
      "Each is continued by a new run, which repeats what failed or was cut off, and spends again.",
  },
  cancel: {
    pastTense: "cancelled",
    effect: "Each run and its descendants end, and their calls are stopped. This cannot be undone.",
  },
};

/**
 * @param {string} name
 * @param {BulkOperation} dryRun
 * @param {RunFilter} filter
 * @param {Action} result
 */
function openConfirmation(name, dryRun, filter, result) {
  const { applied_runs: runCount, run_ids, started_at } = dryRun;
  const label = `${toSentenceCase(name)} ${formatQuantity(runCount, "run")}`;
  const reason = h("input", { placeholder: "Optional" });
  // Runs that start after the count are not affected.
  const isEarlier = Date.parse(filter.until ?? END_OF_TIME) < Date.parse(started_at);
  const request = {
    operation_id: generateId(),
    action: name,
    filter: { ...filter, until: isEarlier ? filter.until : started_at },
  };
  const submit = async () => {
    await callRpc("StartBulkOperation", { ...request, reason: reason.value });
  };
  const examples = run_ids.slice(0, MAX_EXAMPLE_RUNS).map((id) => h("li.mono", id));
  const otherCount = runCount - examples.length;
  const content = [
    h("p", ACTIONS[name].effect),
    h("ul.run-ids", ...examples, otherCount > 0 && h("li", `and ${formatCount(otherCount)} more`)),
    name === "cancel" && createField("Reason", reason),
  ];
  openDialog(`${label}?`, content, { label, isDangerous: name === "cancel", submit, result });
}

/**
 * @param {() => RunFilter} getFilter
 * @param {AbortSignal} signal
 */
export function createBulkControls(getFilter, signal) {
  const action = new Action();
  /** @param {string} name */
  async function countAndConfirm(name) {
    const filter = getFilter();
    const dryRunFilter = { ...filter, until: filter.until ?? END_OF_TIME };
    const request = { action: name, filter: dryRunFilter, dry_run: true };
    let { operation } = await callRpc("StartBulkOperation", request, signal);
    const { operation_id } = operation;
    while (!operation.ended_at) {
      action.show(`Counting: ${formatQuantity(operation.applied_runs, "run")} so far…`, "busy");
      await sleep(COUNT_POLL_INTERVAL_MS);
      ({ operation } = await callRpc("GetBulkOperation", { operation_id }, signal));
    }
    if (operation.applied_runs === 0) return `No matching run can be ${ACTIONS[name].pastTense}.`;
    openConfirmation(name, operation, filter, action);
  }
  const buttons = Object.keys(ACTIONS).map((name) =>
    action.createButton("button", toSentenceCase(name), () => countAndConfirm(name), { name }),
  );

  /**
   * Shows the actions that apply to runs with `status`.
   * @param {string} status
   */
  function selectStatus(status) {
    for (const button of buttons) {
      button.hidden = status !== "" && OPEN_STATUSES.includes(status) === (button.name === "retry");
    }
  }
  const label = "All matching runs";
  const group = h("div.actions", { role: "group", "aria-label": label }, ...buttons);
  group.prepend(h("span.muted", label));
  return { element: h("div.bulk-controls", action.element, group), selectStatus };
}

/** @param {BulkOperation} operation */
function renderOperation(operation) {
  const { operation_id, action, applied_runs, failed_runs, failures, started_at, ended_at } =
    operation;
  const state = !ended_at ? "running" : failed_runs > 0 ? "partial" : "done";
  const counts = [
    `${formatQuantity(applied_runs, "run")} ${ACTIONS[action].pastTense}${ended_at ? "" : " so far"}`,
    failed_runs > 0 && `${formatCount(failed_runs)} rejected`,
  ];
  const showFailures = () => {
    const rows = failures.map(({ run_id, message }) =>
      h("li", createRunLink(run_id), h("p", message)),
    );
    const title = `${formatCount(rows.length)} of ${formatQuantity(failed_runs, "rejection")}`;
    openDialog(title, [h("ul.run-ids", ...rows)]);
  };
  return h(
    "li",
    { "data-id": operation_id },
    createStatusBadge(state),
    h("span", counts.filter(Boolean).join(", ")),
    failed_runs > 0 && h("button.small", { onclick: showFailures }, "Show why"),
    h("span.muted", createRelativeTime(started_at)),
  );
}

/** Creates the list of the bulk operations that are in progress or were the last to end. */
export function createOperationList() {
  const element = h("ul.card.operations", { "aria-label": "Bulk operations", hidden: true });

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const pages = await fetchAllPages("ListBulkOperations", {}, signal);
    const operations = pages
      .flatMap((page) => page.operations)
      .filter(({ dry_run }) => !dry_run)
      .sort((a, b) => Date.parse(b.started_at) - Date.parse(a.started_at))
      .filter(({ ended_at }, index) => !ended_at || index < MAX_ENDED_OPERATIONS);
    // The list omits the failures.
    const detailedOperations = operations.map(async (operation) => {
      const { operation_id, failed_runs } = operation;
      if (failed_runs === 0) return operation;
      return (await callRpc("GetBulkOperation", { operation_id }, signal)).operation;
    });
    const pausedAgents = pages[0].paused_agents.map((name) =>
      h(
        "li",
        { "data-id": `agent ${name}` },
        createStatusBadge("paused"),
        h("span", "New runs of ", h("a", { href: "#/agents" }, name), " start paused"),
      ),
    );
    const rows = [...(await Promise.all(detailedOperations)).map(renderOperation), ...pausedAgents];
    reconcileChildren(element, rows);
    element.hidden = rows.length === 0;
  }
  return { element, load };
}
