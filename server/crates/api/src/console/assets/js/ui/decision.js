// What the controls of approvals, questions and unknown outcomes share.

import { ApiError } from "../api.js";
import { formatJson, parseLosslessJson } from "../format.js";
import { Action } from "./action.js";
import { createField } from "./dialog.js";
import { h } from "./dom.js";
import { formatError } from "./notices.js";

/** The controls that decide a call. They are replaced by the server's response. */
export class DecisionControls {
  action = new Action();
  controls = h("div.actions");
  element = h("div.decision", { tabindex: -1 }, this.action.element, this.controls);

  /**
   * Returns the message of `sendRequest`, or the reason why the call can no longer be decided.
   * @param {() => Promise<string>} sendRequest
   */
  async send(sendRequest) {
    const message = await sendRequest().catch((error) => {
      if (!(error instanceof ApiError && error.reason === "NOT_PENDING")) throw error;
      return h("span.error", `Your decision was not recorded. ${formatError(error)}`);
    });
    const dialog = document.querySelector("dialog");
    if (this.controls.contains(document.activeElement)) this.element.focus();
    // A dialog would return the focus to a button that no longer exists.
    dialog?.addEventListener("close", () => this.element.focus());
    this.controls.remove();
    return message;
  }
}

/**
 * Creates a field in which `value` can be edited as JSON.
 * @param {string} label
 * @param {unknown} value
 * @param {string} hint
 */
export function createJsonField(label, value, hint) {
  const editor = h("textarea.mono", { rows: 10, spellcheck: "false" }, formatJson(value));
  const readValue = () => {
    try {
      return parseLosslessJson(editor.value);
    } catch (cause) {
      throw new Error(`${label}: the text is not valid JSON. ${formatError(cause)}`, { cause });
    }
  };
  return { element: createField(label, editor, hint), readValue };
}
