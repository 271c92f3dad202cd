// A table with an empty state. On a phone, each of its rows becomes a list of labelled values.

import { h, reconcileChildren } from "./dom.js";
import { createTable } from "./widgets.js";

/**
 * @param {string} label
 * @param {string[]} headings As in `createTable`.
 * @param {string} emptyText
 */
export function createTableSection(label, headings, emptyText) {
  const body = h("tbody");
  const [table, emptyState] = [createTable(label, headings, body), h("p.card.none", emptyText)];
  table.classList.add("stacked");
  /** @param {HTMLTableRowElement[]} rows */
  const showRows = (rows) => {
    for (const cell of rows.flatMap((row) => [...row.cells])) {
      cell.dataset.label = headings[cell.cellIndex].replace(">", "");
    }
    reconcileChildren(body, rows);
    [table.hidden, emptyState.hidden] = [rows.length === 0, rows.length > 0];
  };
  return { element: h("section.list-section", table, emptyState), showRows };
}
