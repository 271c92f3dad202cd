// A run's metadata, what it waits for, and its usage against its budget.

import {
  formatCount,
  formatDuration,
  formatMoney,
  formatTimestamp,
  getRunDurationMs,
} from "../format.js";
import { buildHref, buildRunHref } from "../routes.js";
import { h } from "../ui/dom.js";
import { createMeter, createRunLink } from "../ui/widgets.js";

/** @import { Run, Wait } from "../types.js" */

/**
 * What a run waits for, by the kind of the wait. The wait's name follows.
 * @type {Record<string, string | undefined>}
 */
const WAIT_LABELS = {
  approval: "an approval of",
  answer: "an answer to",
  worker: "a free worker or a rate limit for",
  result: "the result of",
  backoff: "the next attempt at",
  earlier_call: "an earlier call to",
  parked: "a retry of the parked",
  timer: "the timer",
  signal: "a signal or a message",
};

/**
 * @param {Run} run
 * @param {Wait} wait
 */
function describeWait({ run_id, pause_reason }, { kind, name, count }) {
  const owner = name === run_id ? [] : [" of ", createRunLink(name)];
  if (kind === "children") return [`${formatCount(count)} ${count === 1 ? "child" : "children"}`];
  if (kind === "budget")
    return [pause_reason === "budget" ? "a higher budget" : "budget", ...owner];
  if (kind === "resume" && pause_reason === "import") {
    return [
      h("code", "runlog import FILE --resume"),
      ", because it was imported while it was open",
    ];
  }
  if (kind === "resume") return ["an operator to end the pause", ...owner];
  return [
    WAIT_LABELS[kind] ?? kind,
    name && " ",
    name && h("code", name),
    count > 1 && ` (${formatCount(count)})`,
  ];
}

/** @param {Run} run */
export function renderWaits(run) {
  return run.waiting_for.map((wait) =>
    h("li", { "data-id": `${wait.kind} ${wait.name}` }, ...describeWait(run, wait)),
  );
}

/**
 * @param {string} label
 * @param {number} used
 * @param {number | undefined} limit
 * @param {(amount: number) => string} format
 */
function renderUsageItem(label, used, limit, format) {
  const hasLimit = limit !== undefined;
  return h(
    "div.usage-item",
    { "data-id": label },
    h("span.muted", label),
    h("span", h("strong", format(used)), hasLimit && h("span.muted", ` of ${format(limit)}`)),
    hasLimit
      ? createMeter(used, limit, `${label} against the budget`)
      : h("span.meter.none", { title: "No limit" }),
  );
}

/** @param {Run} run */
export function renderUsage(run) {
  const { ledger, budget } = run;
  const deadline = budget.deadline_s === undefined ? undefined : budget.deadline_s * 1000;
  return [
    renderUsageItem("Duration", getRunDurationMs(run), deadline, formatDuration),
    renderUsageItem("Steps", ledger.steps, budget.max_steps, formatCount),
    renderUsageItem("Tokens", ledger.tokens, budget.max_tokens, formatCount),
    renderUsageItem("Cost", ledger.cost, budget.max_cost, formatMoney),
  ];
}

/**
 * @param {Run} run
 * @param {string} model
 * @param {{algo?: string, forked_from?: {run_id: string, seq: number}}} started The data of its first event.
 */
export function renderMetadata(run, model, { algo, forked_from }) {
  const { agent, user, parent_run_id, retry_of, retried_by, error_type, priority } = run;
  /**
   * @param {string} filterName
   * @param {string} value
   */
  const renderSearchLink = (filterName, value) => {
    const query = { [filterName]: value, children: parent_run_id && "1" };
    return value && h("a", { href: buildHref("/runs", query) }, value);
  };
  const origin =
    forked_from &&
    buildRunHref(forked_from.run_id, { view: "events", seq: String(forked_from.seq) });
  const labels = Object.entries(run.labels).map((pair) =>
    renderSearchLink("label", pair.join("=")),
  );
  const fields = {
    Agent: renderSearchLink("agent", agent),
    Algorithm: algo?.replace("aaa.session:", "session of "),
    Model: model,
    User: renderSearchLink("user", user),
    Labels: labels.length > 0 && h("span.label-list", ...labels),
    Priority: (priority === "high" || priority === "low") && priority,
    Error: renderSearchLink("error", error_type),
    Parent: parent_run_id && createRunLink(parent_run_id),
    "Retry of": retry_of && createRunLink(retry_of),
    "Retried as": retried_by && createRunLink(retried_by),
    "Forked from":
      forked_from && h("a.mono", { href: origin }, `${forked_from.run_id} #${forked_from.seq}`),
    Started: formatTimestamp(run.started_at),
  };
  const presentFields = Object.entries(fields).filter(([, value]) => value);
  return presentFields.map(([name, value]) =>
    h("div", { "data-id": name }, h("dt", name), h("dd", value)),
  );
}
