// Asks the server what became of an item that its listing no longer has.

import { ApiError, callRpc } from "../api.js";
import { formatJson, formatValue, toSentenceCase } from "../format.js";
import { formatError } from "../ui/notices.js";

/** @import { InboxItem, LogEvent } from "../types.js" */

/**
 * @typedef {object} Outcome
 * @property {string} state Selects the colour.
 * @property {string} label
 * @property {string} [detail]
 * @property {string} [time]
 */

/** @param {string} status */
function describeRunEnd(status) {
  return `The run ended: ${toSentenceCase(status).toLowerCase()}.`;
}

/**
 * @param {LogEvent} event
 * @returns {Outcome}
 */
function describeDecision({ type, data }) {
  const by = data.by ? ` by ${data.by}` : "";
  if (data.expired || type === "runlog.question.expired") {
    return { state: "timeout", label: "Expired", detail: "Nobody answered in time." };
  }
  switch (type) {
    case "aaa.approval.granted": {
      const correction = data.arguments && `With the arguments ${formatJson(data.arguments)}`;
      return { state: "granted", label: `Granted${by}`, detail: correction ?? data.reason };
    }
    case "aaa.approval.denied":
      return { state: "denied", label: `Denied${by}`, detail: data.reason };
    case "runlog.question.answered":
      return { state: "done", label: `Answered${by}`, detail: data.text };
    default: {
      const detail = data.no_effect
        ? "The call had no effect."
        : `The call took effect, with the result ${formatValue(data.result)}`;
      return { state: "done", label: `Resolved${by}`, detail };
    }
  }
}

/**
 * @param {{run_id: string, call_id: string, seq: number}} call
 * @param {AbortSignal} signal
 * @returns {Promise<Outcome | undefined>}
 */
async function fetchCallOutcome({ run_id, call_id, seq }, signal) {
  const response = await callRpc("GetDecision", { run_id, call_id, seq }, signal);
  const { pending, event, run_status } = response;
  if (pending) return undefined;
  if (event) return { ...describeDecision(event), time: event.time };
  const detail = run_status === "running" ? undefined : describeRunEnd(run_status);
  return { state: "cancelled", label: "Cancelled", detail };
}

/**
 * @param {Extract<InboxItem, {kind: "budget"}>} item
 * @param {AbortSignal} signal
 * @returns {Promise<Outcome | undefined>}
 */
async function fetchBudgetOutcome({ run_id, budget }, signal) {
  const { run } = await callRpc("GetRun", { run_id }, signal);
  const detail = run.status === "running" ? undefined : describeRunEnd(run.status);
  if (JSON.stringify(run.budget) !== JSON.stringify(budget)) {
    return { state: "done", label: "Budget changed", detail };
  }
  if (detail) return { state: run.status, label: toSentenceCase(run.status), time: run.ended_at };
  if (run.pause_reason === "budget") return undefined;
  return { state: "idle", label: run.paused ? "Paused by an operator" : "Resumed" };
}

/**
 * Returns undefined if `item` still waits, or may.
 * @param {InboxItem} item
 * @param {boolean} isListingComplete Whether every item of its kind has been read.
 * @param {AbortSignal} signal
 * @returns {Promise<Outcome | undefined>}
 */
export async function fetchOutcome(item, isListingComplete, signal) {
  if (item.kind === "parked") {
    return isListingComplete ? { state: "idle", label: "No longer parked" } : undefined;
  }
  try {
    return await (item.kind === "budget"
      ? fetchBudgetOutcome(item, signal)
      : fetchCallOutcome(item, signal));
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
    return { state: "idle", label: "Erased", detail: formatError(error) };
  }
}
