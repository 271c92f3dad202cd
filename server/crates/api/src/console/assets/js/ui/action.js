// A request that the user starts: its busy state, and its result.

import { isIndeterminate } from "../api.js";
import { requestRefresh } from "../schedule.js";
import { h } from "./dom.js";
import { formatError } from "./notices.js";

/** @import { Attributes, Child } from "./dom.js" */

/** @typedef {() => Promise<Child | void> | Child | void} Perform Returns the result to show. */

/** Runs one request at a time. `element` shows the result until the next one starts. */
export class Action {
  element = h("p.action-result", { role: "status" });
  isBusy = false;

  /**
   * @param {Child | void} result
   * @param {"busy" | "done" | "failed"} [state]
   */
  show(result, state = "done") {
    this.element.dataset.state = state;
    this.element.replaceChildren(...(result ? [h("span", result)] : []));
  }

  /**
   * @param {HTMLElement} button It is not disabled, since it would lose the focus.
   * @param {Perform} perform
   * @returns {Promise<boolean>} Whether `perform` was called and succeeded.
   */
  async run(button, perform) {
    if (this.isBusy) return false;
    this.#setBusy(button, true);
    this.show("Waiting for the server…", "busy");
    try {
      this.show(await perform());
      return true;
    } catch (error) {
      const warning = isIndeterminate(error)
        ? " The request may or may not have taken effect."
        : "";
      this.show(formatError(error) + warning, "failed");
      return false;
    } finally {
      this.#setBusy(button, false);
      requestRefresh();
    }
  }

  /**
   * @param {"button" | `button.${string}`} selector
   * @param {string} label
   * @param {Perform} perform
   * @param {Attributes} [attributes]
   */
  createButton(selector, label, perform, attributes) {
    /** @type {HTMLButtonElement} */
    const button = h(selector, label, {
      type: "button",
      onclick: () => this.run(button, perform),
      ...attributes,
    });
    return button;
  }

  /**
   * @param {HTMLElement} button
   * @param {boolean} isBusy
   */
  #setBusy(button, isBusy) {
    this.isBusy = isBusy;
    button.ariaBusy = button.ariaDisabled = isBusy ? "true" : null;
  }
}
