// A timeline of a run's spans. The axis is scaled to the visible rows, so a long run is readable.

import { formatDuration } from "../format.js";
import { h } from "../ui/dom.js";
import { createIcon } from "../ui/icons.js";
import { createEmptyState } from "../ui/notices.js";
import { RowList } from "../ui/row-list.js";
import { getTone } from "../ui/widgets.js";

/** @import { Span } from "./spans.js" */

const TICKS = [0, 0.25, 0.5, 0.75];
const NORMAL_STATES = ["done", "granted", "running", "waiting", "queued", "backoff"];

/**
 * @param {import("./items.js").RunContext} context
 * @param {import("./log.js").RunLog} log
 */
export function createWaterfall(context, log) {
  let [axisStart, axisEnd] = [0, 1];
  const getEndTime = (/** @type {Span} */ span) =>
    span.end ?? (log.isLoaded ? Math.max(span.start, Date.now()) : span.start);
  /** @param {number} time */
  const formatPosition = (time) =>
    `${(100 * Math.max(0, Math.min(1, (time - axisStart) / (axisEnd - axisStart)))).toFixed(2)}%`;

  /** @param {Span} span */
  const renderCells = (span) => {
    const isUnknown = span.end === undefined && !log.isLoaded;
    const isNormalState = isUnknown || NORMAL_STATES.includes(span.state);
    const [kind, tone] = [span.kind, isNormalState ? undefined : getTone(span.state)];
    const detail = [!isNormalState && span.state.replaceAll("_", " "), span.subject, span.detail]
      .filter(Boolean)
      .join(" · ");
    const bar = {
      "--from": formatPosition(span.start),
      "--to": formatPosition(getEndTime(span)),
      "data-open": span.end === undefined,
    };
    const styleAttributes = { "data-kind": kind, "data-tone": tone };
    return [
      h(
        "span.span-label",
        { ...styleAttributes, title: `${span.label} ${detail}` },
        createIcon(kind),
        h("span", span.label),
        h("span.muted", detail),
      ),
      h("span.track", h("span.span", { ...bar, ...styleAttributes })),
      h("span.number.muted", isUnknown ? "…" : formatDuration(getEndTime(span) - span.start)),
    ];
  };

  const axis = h("span.axis");
  const list = new RowList("Waterfall", renderCells, (span) =>
    context.inspect(span.label, span.events),
  );
  list.onRangeChange = (spans) => {
    if (spans.length === 0) return;
    axisStart = Math.min(...spans.map(({ start }) => start));
    axisEnd = Math.max(axisStart + 4, ...spans.map(getEndTime));
    const offset = axisStart - log.events[0].at;
    const formatTick = (/** @type {number} */ fraction) =>
      fraction > 0 && offset > axisEnd - axisStart
        ? `+${formatDuration(fraction * (axisEnd - axisStart))}`
        : formatDuration(offset + fraction * (axisEnd - axisStart));
    axis.replaceChildren(...TICKS.map((fraction) => h("span", formatTick(fraction))));
  };
  const heading = h("div.row.labels", h("span", "Call"), axis, h("span.number", "Time"));
  const emptyState = createEmptyState(
    "runs",
    "No calls yet",
    "Model calls, tool attempts, waits and children appear here as the run makes them.",
  );

  function update() {
    const isEmpty = log.spans.all.length === 0;
    heading.hidden = list.element.hidden = isEmpty;
    emptyState.hidden = !isEmpty || !log.isLoaded;
    list.show(log.spans.all);
  }
  return { element: h("div.view.waterfall", heading, list.element, emptyState), update };
}
