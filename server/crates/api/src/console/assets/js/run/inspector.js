// The full data of the selected events.

import { formatTimestamp } from "../format.js";
import { h } from "../ui/dom.js";
import { createIcon, createIconButton } from "../ui/icons.js";
import {
  createPayloadLoader,
  createJsonBlock,
  getScopeAttributes,
  createRunLink,
} from "../ui/widgets.js";

/** @import { ParsedEvent } from "./log.js" */

/** @param {import("./items.js").RunContext} context */
export function createInspector(context) {
  const element = h("aside.inspector", { hidden: true, "aria-label": "Inspector" });

  /** @param {ParsedEvent} event */
  const renderEvent = (event) => {
    const { child_run_id } = event.type.startsWith("aaa.") ? event.body : {};
    const fork = {
      onclick: () => context.fork(event),
      ...getScopeAttributes(context.caller, "run"),
    };
    const origin = `seq ${event.seq} · ${formatTimestamp(event.time)} · from ${event.source} · id ${event.id}`;
    return h(
      "section",
      h(
        "header",
        h("strong.mono", event.type),
        child_run_id && createRunLink(child_run_id),
        h("button.ghost", fork, createIcon("fork"), "Fork from here"),
      ),
      h("p.muted", origin),
      event.claimed ? createPayloadLoader(event, createJsonBlock) : createJsonBlock(event.data),
    );
  };

  /**
   * @param {string} title
   * @param {ParsedEvent[]} events
   */
  function show(title, events) {
    const close = createIconButton("close", "Close the inspector", {
      onclick: () => (element.hidden = true),
      "data-key": "Escape",
    });
    element.replaceChildren(
      h("header.pane-bar", h("h2", title), close),
      h(
        "div.inspector-body",
        { tabindex: 0, role: "group", "aria-label": `Events of ${title}` },
        events.length === 0 && h("section.muted", "It has no events."),
        ...events.map(renderEvent),
      ),
    );
    element.hidden = false;
    // On a phone, it is below the conversation.
    element.scrollIntoView({ block: "nearest" });
  }
  return { element, show };
}
