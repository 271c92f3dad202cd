// The buttons in the heading of a run's page.

import { callRpc } from "../api.js";
import { Action } from "../ui/action.js";
import { h } from "../ui/dom.js";
import { getScopeAttributes } from "../ui/widgets.js";
import { openBudgetDialog, openCancelDialog, openForkDialog, openRetryDialog } from "./actions.js";

/** @import { Caller, Run } from "../types.js" */

const RETRYABLE_STATUSES = ["failed", "timeout", "budget_exceeded", "cancelled"];

/**
 * Whether `run` itself is paused, and not only one of its ancestors.
 * @param {Run} run
 */
function hasOwnPause({ paused, waiting_for, run_id }) {
  return paused && waiting_for[0]?.name === run_id;
}

/** @param {Run} run */
function isRetryable({ status, failed_items, parent_run_id, retried_by }) {
  const hasFailed =
    RETRYABLE_STATUSES.includes(status) || (status === "success" && failed_items > 0);
  return hasFailed && !parent_run_id && !retried_by;
}

/**
 * @param {Caller} caller
 * @param {() => Run} getRun
 * @param {import("./log.js").RunLog} log
 */
export function createRunControls(caller, getRun, log) {
  const action = new Action();
  /**
   * @param {string} label
   * @param {string} key
   * @param {string} scope
   * @param {() => unknown} onclick
   */
  const createButton = (label, key, scope, onclick) =>
    h("button", { onclick, "data-key": key, ...getScopeAttributes(caller, scope) }, label);
  const togglePause = async () => {
    const isPaused = hasOwnPause(getRun());
    await callRpc(isPaused ? "ResumeRun" : "PauseRun", { run_id: getRun().run_id });
    return isPaused ? "The run was resumed." : "The run was paused. Attempts in flight finish.";
  };
  /** @type {HTMLButtonElement} */
  const pause = createButton("Pause", "p", "run", () => action.run(pause, togglePause));
  const budget = createButton("Budget", "b", "admin", () => openBudgetDialog(getRun(), action));
  const cancel = createButton("Cancel", "c", "run", () => openCancelDialog(getRun(), action));
  const retry = createButton("Retry", "r", "run", () => openRetryDialog(caller, getRun(), action));
  const fork = createButton("Fork", "f", "run", () =>
    openForkDialog(caller, getRun(), log, log.findForkSeq()),
  );

  function update() {
    const run = getRun();
    const isSession = log.events[0]?.body.algo?.startsWith("aaa.session:") ?? false;
    const [label, hasEnded] = [hasOwnPause(run) ? "Resume" : "Pause", run.status !== "running"];
    if (pause.textContent !== label) pause.textContent = label;
    pause.hidden = budget.hidden = hasEnded || run.pause_reason === "import";
    cancel.hidden = hasEnded;
    retry.hidden = !log.isLoaded || isSession || !isRetryable(run);
    fork.hidden = !log.isLoaded || isSession;
  }
  return { element: h("div.actions", pause, budget, cancel, retry, fork), action, update };
}
