// A run's events, and the state that is folded from them.

import { Maps } from "./maps.js";
import { Spans } from "./spans.js";
import { Transcript } from "./transcript.js";

/** @import { LogEvent, Preview } from "../types.js" */

/**
 * An event with its time in milliseconds. `body` is its data, or empty if that is claimed. An
 * erased event's `body` may lack any field.
 * @typedef {LogEvent & {at: number, body: any}} ParsedEvent
 */

/**
 * Returns the id of the request that the result or attempt `event` belongs to.
 * @param {ParsedEvent} event
 */
export function getRequestId(event) {
  return event.id.replace(/:(result|fired|attempt:\d+)$/, "");
}

/**
 * Whether `event` is a call's result, which is a valid fork point unless a child is open.
 * @param {ParsedEvent} event
 */
export function isResult(event) {
  return /^aaa\.(llm|tool)\.(completed|failed)$/.test(event.type);
}

export class RunLog {
  /**
   * Indexed by seq.
   * @type {ParsedEvent[]}
   */
  events = [];
  /**
   * The events, other than calls, that determine the state of a graph's nodes.
   * @type {ParsedEvent[]}
   */
  decisions = [];
  spans = new Spans();
  maps = new Maps();
  transcript = new Transcript();
  /**
   * Its `aaa.run.completed`. Other events may follow, such as the ends of its children.
   * @type {ParsedEvent | undefined}
   */
  outcome;

  #initialLength;

  /** @param {number} [initialLength] The length of the log when its stream is opened. */
  constructor(initialLength = 0) {
    this.#initialLength = initialLength;
  }

  /** Until this is true, a call that has no result here may have one in the log. */
  get isLoaded() {
    return this.events.length >= this.#initialLength;
  }

  /** @param {LogEvent} stored */
  add(stored) {
    const body = stored.claimed ? {} : stored.data;
    const event = { ...stored, at: Date.parse(stored.time), body };
    this.events.push(event);
    if (/^(aaa\.(plan|node|fsm|route)|runlog\.(node|map))\./.test(event.type)) {
      this.decisions.push(event);
    }
    if (event.type === "aaa.run.completed") this.outcome = event;
    this.spans.add(event);
    const call = this.spans.findCall(event);
    this.maps.add(event, call);
    this.transcript.add(event, call);
  }

  /** @param {Preview} preview */
  addPreview(preview) {
    const call = this.spans.addPreview(preview);
    if (call) this.transcript.addPreview(call, preview);
  }

  /**
   * Returns the seq of the last event to keep in a fork that continues from `result`. A model call
   * that failed is made again, so neither its failure nor its last attempts are kept.
   * @param {ParsedEvent | undefined} result The default is the latest result.
   */
  findForkSeq(result = this.events.findLast(isResult)) {
    const failedCall = result?.type === "aaa.llm.failed" && this.spans.findCall(result);
    let seq = result?.seq ?? 0;
    if (!failedCall) return seq;
    while (seq > failedCall.request.seq && this.spans.findCall(this.events[seq]) === failedCall) {
      seq--;
    }
    return seq;
  }
}
