// Folds events into the items of a workflow's maps.

import { getCutOffState } from "./spans.js";

/** @import { ParsedEvent } from "./log.js" */
/** @import { Call } from "./spans.js" */

/**
 * @typedef {object} MapItem
 * @property {number} index
 * @property {unknown} [value] Unknown if its page of items is over 1 MiB.
 * @property {Call} [call]
 * @property {ParsedEvent} [failure] Its `runlog.node.failed`, if an expression failed.
 */

/**
 * @typedef {object} NodeMap
 * @property {MapItem[]} items
 * @property {number} [total] Unknown until a page of items has been read.
 */

/**
 * @param {MapItem} item
 * @param {ParsedEvent | undefined} outcome The run's outcome.
 */
export function getItemState({ call, failure }, outcome) {
  return failure ? "failed" : (call?.state ?? (outcome ? "not_reached" : "pending"));
}

/**
 * Counts the items of `map`. An item that the end of the run cut off has not failed.
 * @param {NodeMap} map
 * @param {ParsedEvent | undefined} outcome The run's outcome.
 * @param {boolean} continuesOnError
 */
export function summarizeMap({ items, total }, outcome, continuesOnError) {
  const counts = { done: 0, failed: 0, cutOff: 0, waiting: 0 };
  for (const { call, failure } of items) {
    if (call?.state === "done") counts.done++;
    else if (call?.isCutOff) counts.cutOff++;
    else if (failure || call?.result) counts.failed++;
    else if (call?.state === "waiting") counts.waiting++;
  }
  let state = counts.waiting > 0 ? "waiting" : "running";
  if (counts.failed > 0 && !continuesOnError) state = "failed";
  else if (counts.done + counts.failed === total) state = counts.failed > 0 ? "partial" : "done";
  else if (outcome) state = getCutOffState(outcome);
  return { ...counts, state };
}

export class Maps {
  /** @type {Map<string, NodeMap>} */
  byNode = new Map();

  /**
   * @param {ParsedEvent} event
   * @param {Call | undefined} call The call that `event` belongs to.
   */
  add(event, call) {
    const { type, body } = event;
    if (call?.request === event && call.node !== undefined && call.index !== undefined) {
      this.#getItem(call.node, call.index).call = call;
    } else if (type === "runlog.map.started" && body.node_id) {
      this.#getMap(body.node_id);
    } else if (type === "runlog.map.items" && body.items) {
      this.#getMap(body.node_id).total = body.total;
      for (const [offset, value] of body.items.entries()) {
        this.#getItem(body.node_id, body.offset + offset).value = value;
      }
    } else if (type === "runlog.node.failed" && typeof body.index === "number") {
      this.#getItem(body.node_id, body.index).failure = event;
    }
  }

  /** @param {string} node */
  #getMap(node) {
    const map = this.byNode.get(node) ?? { items: [] };
    this.byNode.set(node, map);
    return map;
  }

  /**
   * @param {string} node
   * @param {number} index
   */
  #getItem(node, index) {
    const { items } = this.#getMap(node);
    while (items.length <= index) items.push({ index: items.length });
    return items[index];
  }
}
