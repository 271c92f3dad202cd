// The form that answers a model's question.

import { callRpc } from "../api.js";
import { DecisionControls } from "./decision.js";
import { h } from "./dom.js";
import { getScopeAttributes } from "./widgets.js";

/**
 * @param {import("../types.js").Caller} caller
 * @param {{run_id: string, call_id: string, choices?: string[]}} question
 */
export function createAnswerForm(caller, { run_id, call_id, choices = [] }) {
  const decisionControls = new DecisionControls();
  const { action } = decisionControls;
  /** @param {string} text */
  const sendAnswer = (text) =>
    decisionControls.send(async () => {
      await callRpc("AnswerQuestion", { run_id, call_id, text });
      return "The answer is recorded.";
    });
  const scopeAttributes = getScopeAttributes(caller, "run");
  const input = h("input", scopeAttributes, {
    "aria-label": "Your answer",
    placeholder: "Your answer",
    required: true,
  });
  const submitButton = h("button.primary", scopeAttributes, "Answer");
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    action.run(submitButton, () => sendAnswer(input.value));
  };
  decisionControls.controls.append(
    ...choices.map((choice) =>
      action.createButton("button.choice", choice, () => sendAnswer(choice), scopeAttributes),
    ),
    h("form.answer", { onsubmit }, input, submitButton),
  );
  return decisionControls.element;
}
