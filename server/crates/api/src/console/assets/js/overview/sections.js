// Parts that the sections of the overview share.

import { fetchAllPages } from "../api.js";
import { formatCount } from "../format.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createTable } from "../ui/widgets.js";

/** @import { Responses } from "../types.js" */

const MAX_ROWS = 10;

/**
 * Returns the sums from the first of `days`.
 * @template {"ListUsage" | "ListOutcomes"} Rpc
 * @param {Rpc} rpc
 * @param {string[]} days
 * @param {{by: string[], user?: string}} query
 * @param {AbortSignal} signal
 * @returns {Promise<Responses[Rpc]["rows"][number][]>}
 */
export async function fetchSums(rpc, days, query, signal) {
  const pages = await fetchAllPages(rpc, { ...query, since: `${days[0]}T00:00:00Z` }, signal);
  return pages.flatMap((page) => /** @type {Responses[Rpc]["rows"][number][]} */ (page.rows));
}

/** @param {number[]} amounts */
export function sumAmounts(amounts) {
  return amounts.reduce((total, amount) => total + amount, 0);
}

/**
 * @param {string} label
 * @param {string} value
 */
export function renderTotal(label, value) {
  return h("div.card", { "data-id": label }, h("dt", label), h("dd", value));
}

/**
 * Creates a table that shows the first rows of a ranking, and says how many it omits.
 * @param {string} label
 * @param {string[]} headings
 */
export function createRanking(label, headings) {
  const [body, remainder] = [h("tbody"), h("p.muted")];
  const element = h("div.ranking", createTable(label, headings, body), remainder);
  /**
   * @template Row
   * @param {Row[]} rows
   * @param {(row: Row, index: number) => HTMLElement} renderRow
   */
  function show(rows, renderRow) {
    reconcileChildren(body, rows.slice(0, MAX_ROWS).map(renderRow));
    element.hidden = rows.length === 0;
    remainder.hidden = rows.length <= MAX_ROWS;
    remainder.textContent = `The first ${MAX_ROWS} of ${formatCount(rows.length)}`;
  }
  return { element, show };
}
