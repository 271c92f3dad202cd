// The buttons that grant or deny an approval request.

import { callRpc } from "../api.js";
import { createJsonField, DecisionControls } from "./decision.js";
import { createField, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { getScopeAttributes } from "./widgets.js";

/** @import { Caller, Responses } from "../types.js" */

/** @typedef {{granted: boolean, reason?: string, arguments?: unknown}} Decision */

/**
 * @param {Decision} decision
 * @param {Responses["ResolveApproval"]} response
 */
function describeResponse({ granted, reason }, { already_decided, decided_by }) {
  const verb = granted ? "granted" : "denied";
  if (!already_decided) return `You ${verb} this call.`;
  const state = `This call was ${verb} already${decided_by && ` by ${decided_by}`}.`;
  return `${state} Your ${reason ? "reason" : "decision"} was not recorded.`;
}

/**
 * @param {Caller} caller
 * @param {{run_id: string, call_id: string, name: string, arguments?: unknown}} approval Its
 *   `arguments` can be edited if they are given. If they are null, the call cannot be granted.
 */
export function createApprovalButtons(caller, approval) {
  const { run_id, call_id, name } = approval;
  const decisionControls = new DecisionControls();
  const { action } = decisionControls;
  /** @param {Decision} decision */
  const sendDecision = (decision) =>
    decisionControls.send(async () => {
      const response = await callRpc("ResolveApproval", { run_id, call_id, ...decision });
      return describeResponse(decision, response);
    });
  const openDenyDialog = () => {
    const reason = h("input", { placeholder: "Optional" });
    openDialog(`Deny ${name}`, [createField("Reason", reason, "The model is shown it.")], {
      label: "Deny the call",
      isDangerous: true,
      submit: () => sendDecision({ granted: false, reason: reason.value }),
      result: action,
    });
  };
  const openEditDialog = () => {
    const hint = "The tool runs with these, and the model is told of the change.";
    const field = createJsonField("Arguments", approval.arguments, hint);
    const submit = () => {
      const value = field.readValue();
      // The API reads null as "no correction", which would grant the original arguments.
      if (value === null) throw new Error("Arguments: the value must be a JSON object");
      return sendDecision({ granted: true, arguments: value });
    };
    const label = "Grant with these arguments";
    openDialog(`Correct ${name}`, [field.element], { label, submit, result: action });
  };
  const scopeAttributes = getScopeAttributes(caller, "approve");
  const grantAttributes =
    approval.arguments === null
      ? { disabled: true, title: "Load the arguments first." }
      : scopeAttributes;
  decisionControls.controls.append(
    h("button", { onclick: openDenyDialog, ...scopeAttributes }, "Deny"),
    h("button", { onclick: openEditDialog, hidden: !approval.arguments }, scopeAttributes, "Edit"),
    action.createButton(
      "button.primary",
      "Grant",
      () => sendDecision({ granted: true }),
      grantAttributes,
    ),
  );
  return decisionControls.element;
}
