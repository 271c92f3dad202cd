// The dialogs that cancel, retry and fork a run, and that change its budget.

import { callRpc } from "../api.js";
import { formatCount, formatMoney } from "../format.js";
import { generateId } from "../ids.js";
import { buildRunHref } from "../routes.js";
import { createField, openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { getScopeAttributes } from "../ui/widgets.js";

/** @import { Budget, Caller, Run } from "../types.js" */
/** @import { Action } from "../ui/action.js" */

/** @type {{name: keyof Budget, label: string, step: string}[]} */
const BUDGET_LIMITS = [
  { name: "max_steps", label: "Steps", step: "1" },
  { name: "max_tokens", label: "Tokens", step: "1" },
  { name: "max_cost", label: "Cost in dollars", step: "any" },
  { name: "deadline_s", label: "Deadline in seconds", step: "any" },
];

/**
 * `getBudget` returns the limits that the user has entered.
 * @param {string} legend
 * @param {Budget} budget The current limits.
 * @param {typeof BUDGET_LIMITS} limits
 */
function createBudgetFields(legend, budget, limits = BUDGET_LIMITS) {
  const inputs = limits.map(({ name, step }) =>
    h("input", { type: "number", name, min: 0, step, placeholder: budget[name] ?? "No limit" }),
  );
  const fields = limits.map(({ label }, index) => createField(label, inputs[index]));
  const getBudget = () =>
    Object.fromEntries(
      inputs.filter(({ value }) => value).map(({ name, valueAsNumber }) => [name, valueAsNumber]),
    );
  return { element: h("fieldset", h("legend", legend), ...fields), getBudget };
}

/** @param {Caller} caller */
function createModelInput(caller) {
  return h("input", { placeholder: "Unchanged", ...getScopeAttributes(caller, "define") });
}

/**
 * @param {Run} run
 * @param {Action} result
 */
export function openCancelDialog({ run_id }, result) {
  const reason = h("input", { placeholder: "Optional" });
  const warning = h(
    "p",
    "The run and its children end, and their calls are stopped. This cannot be undone.",
  );
  const submit = async () => {
    const { run } = await callRpc("CancelRun", { run_id, reason: reason.value });
    return run.status === "cancelled"
      ? "The run is cancelled."
      : "The run had already ended, and was not changed.";
  };
  openDialog("Cancel this run?", [warning, createField("Reason", reason)], {
    label: "Cancel the run",
    isDangerous: true,
    submit,
    result,
  });
}

/**
 * @param {Pick<Run, "run_id" | "budget" | "ledger">} run
 * @param {Action} [result]
 */
export function openBudgetDialog({ run_id, budget, ledger }, result) {
  // Only a deadline can be added to an open run.
  const limits = BUDGET_LIMITS.filter(({ name }) => name === "deadline_s" || name in budget);
  const fields = createBudgetFields("New totals", budget, limits);
  const submit = async () => {
    const changes = fields.getBudget();
    if (Object.keys(changes).length === 0) throw new Error("Enter at least one limit");
    const { run } = await callRpc("UpdateBudget", { run_id, budget: changes });
    const isLowered = limits.some(({ name }) => (run.budget[name] ?? 0) < changes[name]);
    return isLowered ? "The budget was set to the tenant’s limit." : "The budget was changed.";
  };
  const spend = h(
    "p",
    `So far it has used ${formatCount(ledger.steps)} steps, ${formatCount(ledger.tokens)} tokens and ${formatMoney(ledger.cost)}. A run that its budget has paused continues.`,
  );
  openDialog("Change the budget", [spend, fields.element], {
    label: "Set the budget",
    submit,
    result,
  });
}

/**
 * @param {Caller} caller
 * @param {Run} run
 * @param {Action} result
 */
export function openRetryDialog(caller, { run_id, budget }, result) {
  const model = createModelInput(caller);
  const fields = createBudgetFields("Budget for the new calls", budget);
  const submit = async () => {
    const request = { run_id, model: model.value.trim(), budget: fields.getBudget() };
    const { run, created } = await callRpc("RetryRun", request);
    if (!created) return "It had been retried already, so these settings were not applied.";
    location.hash = buildRunHref(run.run_id);
  };
  const content = [
    h(
      "p",
      "A new run keeps the finished calls and children, and repeats what failed or was cut off.",
    ),
    createField("Model", model, "As provider/model."),
    fields.element,
  ];
  openDialog("Retry this run", content, { label: "Start the retry", submit, result });
}

/**
 * @param {Caller} caller
 * @param {Run} run
 * @param {import("./log.js").RunLog} log
 * @param {number} seq The last event to keep.
 */
export function openForkDialog(caller, run, log, seq) {
  const showEventType = () =>
    (eventTypeLabel.textContent =
      log.events[seqInput.valueAsNumber]?.type ?? "There is no such event.");
  const seqInput = h("input", {
    type: "number",
    required: true,
    min: 0,
    value: seq,
    oninput: showEventType,
  });
  const eventTypeLabel = h("span.mono");
  const [model, agent] = [createModelInput(caller), h("input", { placeholder: run.agent })];
  const fields = createBudgetFields("Budget, with what has been spent so far", run.budget);
  /**
   * By the form's values. Repeating them after a lost response finds the same fork.
   * @type {Record<string, string>}
   */
  const forkIds = {};
  const submit = async () => {
    const settings = {
      at_seq: seqInput.valueAsNumber,
      agent: agent.value.trim(),
      model: model.value.trim(),
      budget: fields.getBudget(),
    };
    const fork_id = (forkIds[JSON.stringify(settings)] ??= generateId());
    await callRpc("ForkRun", { run_id: run.run_id, fork_id, ...settings });
    location.hash = buildRunHref(fork_id);
  };
  showEventType();
  const content = [
    h(
      "p",
      "A new run begins with this one’s events, and continues independently. Only the calls after that point are executed again.",
    ),
    createField("Last event to keep", seqInput, eventTypeLabel),
    h(
      "div.pair",
      createField("Agent", agent, "A stored agent’s name."),
      createField("Model", model, "As provider/model."),
    ),
    fields.element,
  ];
  openDialog("Fork this run", content, { label: "Start the fork", submit });
}
