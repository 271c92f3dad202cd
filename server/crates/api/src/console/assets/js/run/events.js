// The raw events of a run.

import { formatCount, formatDuration } from "../format.js";
import { h } from "../ui/dom.js";
import { RowList } from "../ui/row-list.js";

/** @import { ParsedEvent } from "./log.js" */

const PREVIEW_CHARACTERS = 160;

/**
 * @param {import("./items.js").RunContext} context
 * @param {import("./log.js").RunLog} log
 */
export function createEventList(context, log) {
  /** @type {ParsedEvent[]} */
  let matchingEvents = [];
  let [scannedCount, pattern] = [0, /(?:)/];

  /** @param {ParsedEvent} event */
  const renderCells = (event) => [
    h("span.number.muted", event.seq),
    h("span.mono", event.type),
    h(
      "span.mono.muted",
      event.claimed ? "over 1 MiB" : JSON.stringify(event.data).slice(0, PREVIEW_CHARACTERS),
    ),
    h("span.number.muted", formatDuration(event.at - log.events[0].at)),
  ];
  const list = new RowList("Events", renderCells, (event) =>
    context.inspect(`Event ${event.seq}`, [event]),
  );

  const oninput = () => {
    pattern = new RegExp(filter.value.trim().replace(/[^\w\s]/g, "\\$&"), "i");
    [matchingEvents, scannedCount, list.element.scrollTop] = [[], 0, 0];
    update();
  };
  const name = "Filter by type or data";
  const filter = h("input", {
    type: "search",
    placeholder: name,
    "aria-label": name,
    "data-key": "/",
    oninput,
  });
  const matchCountLabel = h("span.muted.number", { role: "status" });

  function update() {
    for (; scannedCount < log.events.length; scannedCount++) {
      const event = log.events[scannedCount];
      if (pattern.test(event.type) || pattern.test(JSON.stringify(event.data)))
        matchingEvents.push(event);
    }
    matchCountLabel.textContent = filter.value
      ? `${formatCount(matchingEvents.length)} of ${formatCount(scannedCount)}`
      : "";
    list.show(matchingEvents);
  }

  /** @param {ParsedEvent} event */
  const reveal = (event) => list.select(event);
  return {
    element: h("div.view.events", h("div.filter", filter, matchCountLabel), list.element),
    update,
    reveal,
  };
}
