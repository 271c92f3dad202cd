// Modal forms.

import { Action } from "./action.js";
import { h } from "./dom.js";

/** @import { Perform } from "./action.js" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Submission
 * @property {string} label
 * @property {boolean} [isDangerous]
 * @property {Perform} submit
 * @property {Action} [result] Shows the result of `submit` after the dialog has closed.
 */

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function createField(label, control, hint) {
  return h("div.field", h("label", h("span", label), control), hint && h("small", hint));
}

/**
 * The dialog closes once `submit` has succeeded. Otherwise it shows the error.
 * @param {string} title
 * @param {Child[]} content
 * @param {Submission} [submission]
 */
export function openDialog(title, content, submission) {
  const action = new Action();
  action.element.role = "alert";
  const { label, isDangerous, submit, result } = submission ?? {};
  const confirmButton = h(isDangerous ? "button.danger" : "button.primary", label);
  const closeButton = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  // If the user closes the dialog during a request, the request's state moves to `result`.
  const copyResult = () => {
    const state = /** @type {"busy" | "done" | "failed" | undefined} */ (
      action.element.dataset.state
    );
    if (state) result?.show(action.element.firstChild?.cloneNode(true), state);
  };
  /** @param {SubmitEvent} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (!submit) return;
    if (await action.run(confirmButton, submit)) dialog.close();
    if (!dialog.open) copyResult();
  };
  const onclose = () => {
    copyResult();
    dialog.remove();
  };
  const actions = h("div.actions", closeButton, submission && confirmButton);
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose },
    h("form", { onsubmit }, h("h2", title), ...content, action.element, actions),
  );
  document.body.append(dialog);
  dialog.showModal();
}
