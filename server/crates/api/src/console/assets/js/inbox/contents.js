// The content and the controls of each kind of inbox card.

import { callRpc } from "../api.js";
import { formatCount, formatMoney } from "../format.js";
import { buildRunHref } from "../routes.js";
import { openBudgetDialog, openCancelDialog } from "../run/actions.js";
import { Action } from "../ui/action.js";
import { createApprovalButtons } from "../ui/approval.js";
import { createJsonField, DecisionControls } from "../ui/decision.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { createAnswerForm } from "../ui/question.js";
import {
  createExpandableText,
  createJsonBlock,
  createPayloadLoader,
  getScopeAttributes,
  LONG_PREVIEW_CHARACTERS,
} from "../ui/widgets.js";

/** @import { Approval, Caller, InboxItem, Parked, Question, Run, UnresolvedCall } from "../types.js" */
/** @import { Child } from "../ui/dom.js" */

/**
 * @typedef {object} CardContent
 * @property {string} title
 * @property {[string, Child][]} properties Each a label and a value.
 * @property {Child} body
 * @property {HTMLElement} controls
 */

const BUDGET_LIMITS = /** @type {const} */ ([
  { label: "Steps", spend: "steps", limit: "max_steps", format: formatCount },
  { label: "Tokens", spend: "tokens", limit: "max_tokens", format: formatCount },
  { label: "Cost", spend: "cost", limit: "max_cost", format: formatMoney },
]);

/**
 * @param {Approval | UnresolvedCall} call
 * @param {(value: unknown) => void} [onLoad] Called with arguments that were not sent inline.
 */
function renderArguments(call, onLoad) {
  if (call.arguments !== null) return createJsonBlock(call.arguments);
  return createPayloadLoader(call, (data) => {
    onLoad?.(data.arguments);
    return createJsonBlock(data.arguments);
  });
}

/**
 * @param {Caller} caller
 * @param {Approval} approval
 * @returns {CardContent}
 */
function renderApproval(caller, approval) {
  const controls = h("div", createApprovalButtons(caller, approval));
  const body = renderArguments(approval, (value) =>
    controls.replaceChildren(createApprovalButtons(caller, { ...approval, arguments: value })),
  );
  return { title: approval.name, properties: [["Reason", approval.reason]], body, controls };
}

/**
 * @param {Caller} caller
 * @param {Question} question
 * @returns {CardContent}
 */
function renderQuestion(caller, question) {
  const body = createExpandableText("div.prose", question.question, LONG_PREVIEW_CHARACTERS);
  return { title: "", properties: [], body, controls: createAnswerForm(caller, question) };
}

/**
 * @param {Caller} caller
 * @param {UnresolvedCall} call
 * @returns {CardContent}
 */
function renderUnknownOutcome(caller, call) {
  const { run_id, call_id, name } = call;
  const decisionControls = new DecisionControls();
  /**
   * @param {string} title
   * @param {Child} content
   * @param {() => object} getFinding
   */
  const openFindingDialog = (title, content, getFinding) =>
    openDialog(title, [content], {
      label: "Record it",
      result: decisionControls.action,
      submit: () =>
        decisionControls.send(async () => {
          await callRpc("ResolveCall", { run_id, call_id, ...getFinding() });
          return "The finding is recorded.";
        }),
    });
  const recordNoEffect = () => {
    const warning = h("p", "A repeat of the call may then run without approval.");
    openFindingDialog(`${name} had no effect`, warning, () => ({ no_effect: true }));
  };
  const recordResult = () => {
    const field = createJsonField("Result", null, "As JSON. The model is shown it.");
    openFindingDialog(`${name} took effect`, field.element, () => ({ result: field.readValue() }));
  };
  const scopeAttributes = getScopeAttributes(caller, "approve");
  decisionControls.controls.append(
    h("button", { onclick: recordNoEffect, ...scopeAttributes }, "It had no effect"),
    h("button", { onclick: recordResult, ...scopeAttributes }, "It took effect"),
  );
  return {
    title: name,
    properties: [
      ["Reason", "the call started, and no reliable result arrived"],
      ["Idempotency key", h("span.mono", call.idempotency_key)],
    ],
    body: renderArguments(call),
    controls: decisionControls.element,
  };
}

/**
 * @param {Caller} caller
 * @param {Run} run
 * @returns {CardContent}
 */
function renderExhaustedBudget(caller, run) {
  const action = new Action();
  const buttons = h(
    "div.actions",
    h(
      "button",
      { onclick: () => openCancelDialog(run, action), ...getScopeAttributes(caller, "run") },
      "Cancel run",
    ),
    h(
      "button.primary",
      { onclick: () => openBudgetDialog(run, action), ...getScopeAttributes(caller, "admin") },
      "Raise the budget",
    ),
  );
  /** @type {CardContent["properties"]} */
  const properties = [["Reason", "the budget does not cover the next call"]];
  for (const { label, spend, limit, format } of BUDGET_LIMITS) {
    const maximum = run.budget[limit];
    if (maximum !== undefined)
      properties.push([label, `${format(run.ledger[spend])} of ${format(maximum)}`]);
  }
  return {
    title: "",
    properties,
    body: null,
    controls: h("div.decision", action.element, buttons),
  };
}

/**
 * @param {Caller} caller
 * @param {Parked & {group: string}} event
 * @returns {CardContent}
 */
function renderParkedEvent(caller, { group, run_id, seq, error }) {
  const action = new Action();
  const retryEvent = async () => {
    const { retried } = await callRpc("RetryParked", { group, run_id });
    return retried > 0 ? "The event is queued again." : "The event was no longer parked.";
  };
  const scopeAttributes = getScopeAttributes(caller, "admin");
  const button = action.createButton("button.primary", "Retry", retryEvent, scopeAttributes);
  const href = buildRunHref(run_id, { view: "events", seq: String(seq) });
  return {
    title: group,
    properties: [
      ["Reason", "the group failed to handle the event, which blocks the run’s later events"],
      ["Event", h("a", { href }, `#${seq}`)],
    ],
    body: createExpandableText("pre", error),
    controls: h("div.decision", action.element, h("div.actions", button)),
  };
}

/**
 * @param {Caller} caller
 * @param {InboxItem} item
 */
export function renderCardContent(caller, item) {
  switch (item.kind) {
    case "approval":
      return renderApproval(caller, item);
    case "question":
      return renderQuestion(caller, item);
    case "unresolved":
      return renderUnknownOutcome(caller, item);
    case "budget":
      return renderExhaustedBudget(caller, item);
    case "parked":
      return renderParkedEvent(caller, item);
  }
}
