// A bar chart by day, with the same values as a table.

import { h, reconcileChildren } from "../ui/dom.js";
import { createTable } from "../ui/widgets.js";

/**
 * @typedef {object} Series
 * @property {string} label
 * @property {string} color The name of a CSS variable, without its dashes.
 * @property {(number | undefined)[]} values By day. `undefined` means that a day has none.
 */

const DAY_FORMAT = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  timeZone: "UTC",
});

/** @param {string} day */
function formatDay(day) {
  return DAY_FORMAT.format(new Date(day));
}

/**
 * Rounds `value` up to 1, 2, 4, 6 or 8 times a power of ten.
 * @param {number} value
 */
function roundAxisLimit(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((factor) => factor * unit >= value) ?? 10);
}

/** @param {string} color */
export function createSwatch(color) {
  return h("span.swatch", { "--color": `var(--${color})` });
}

/**
 * @param {string} title
 * @param {boolean} isStacked If false, each series is drawn in front of the earlier ones.
 * @param {string} emptyText
 */
export function createChart(title, isStacked, emptyText) {
  const [figure, tableContainer] = [h("div"), h("div")];
  const details = h("details", h("summary", "Show as a table"), tableContainer);

  /**
   * @param {string[]} days
   * @param {Series[]} series
   * @param {(value: number) => string} format
   */
  function show(days, series, format) {
    const bars = days.map((_, index) => {
      let top = 0;
      return series.map(({ color, values }) => {
        const bottom = isStacked ? top : 0;
        top = bottom + (values[index] ?? 0);
        return { color, bottom, top };
      });
    });
    const highestValue = Math.max(0, ...bars.flat().map(({ top }) => top));
    details.hidden = highestValue === 0;
    if (highestValue === 0) return reconcileChildren(figure, [h("p.chart-empty", emptyText)]);
    const limit = roundAxisLimit(highestValue);
    /** @param {number} index */
    const formatValues = (index) =>
      series.map(({ values }) => (values[index] === undefined ? "–" : format(values[index])));
    const columns = bars.map((segments, index) => {
      const lines = formatValues(index).map((text, row) => `${series[row].label}: ${text}`);
      const visibleSegments = segments.filter(({ bottom, top }) => top > bottom);
      return h(
        "div.column",
        { title: [formatDay(days[index]), ...lines].join("\n") },
        ...visibleSegments.map(({ color, bottom, top }) =>
          h("span", {
            "--color": `var(--${color})`,
            "--from": bottom / limit,
            "--to": top / limit,
          }),
        ),
      );
    });
    const labelledDays = new Set([days[0], days[days.length >> 1], days[days.length - 1]]);
    const plot = h(
      "div.plot",
      { role: "img", "aria-label": `${title}, by day. A table of the values follows.` },
      h("div.value-axis", h("span", format(limit)), h("span", format(0))),
      h("div.columns", ...columns),
      h("div.day-axis", ...[...labelledDays].map((day) => h("span", formatDay(day)))),
    );
    const legend = series.map(({ label, color }) => h("li", createSwatch(color), h("span", label)));
    reconcileChildren(figure, [h("div", plot, h("ul.legend", ...legend))]);
    const rows = days.map((day, index) =>
      h("tr", h("td", day), ...formatValues(index).map((text) => h("td.number", text))),
    );
    const headings = ["Day (UTC)", ...series.map(({ label }) => `>${label}`)];
    const table = createTable(`${title} by day`, headings, h("tbody", ...rows.reverse()));
    reconcileChildren(tableContainer, [table]);
  }
  return { element: h("section.card.chart", h("h2", title), figure, details), show };
}
