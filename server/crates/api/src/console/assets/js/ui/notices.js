// Empty states, error messages, and the states of data that is loading, unknown or stale.

import { ApiError, isTransient } from "../api.js";
import { pollServer } from "../schedule.js";
import { h } from "./dom.js";
import { createIcon } from "./icons.js";

const POLL_INTERVAL_MS = 2000;
/** A load that takes longer is shown as an outage, before its request times out. */
const SLOW_LOAD_MS = 5000;

/** @param {unknown} error */
export function formatError(error) {
  const message = error instanceof Error ? error.message : String(error);
  return message.charAt(0).toUpperCase() + message.slice(1).replace(/\.?$/, ".");
}

/**
 * @param {import("./icons.js").IconName} name
 * @param {string} title
 * @param {string} description
 * @param {...import("./dom.js").Child} children
 */
export function createEmptyState(name, title, description, ...children) {
  return h("div.empty", createIcon(name), h("h2", title), h("p", description), ...children);
}

/** @param {unknown} error */
export function createErrorState(error) {
  const status = error instanceof ApiError ? error.status : 0;
  if (status === 403) return createEmptyState("approval", "No access", formatError(error));
  if (status === 404) return createEmptyState("search", "Not found", formatError(error));
  const retryButton = h("button", { onclick: () => location.reload() }, "Try again");
  return createEmptyState("alert", "This cannot be shown", formatError(error), retryButton);
}

/** Creates the placeholder for a value that the server has not provided. */
export function createUnknownValue() {
  return h("span.muted", "Unknown");
}

/** Creates a notice, which stays in view, that what is on the page may have changed since. */
export function createStaleNotice() {
  const element = h("p.stale-notice", { role: "alert" });
  let currentAt = new Date();
  /**
   * @param {boolean} isStale
   * @param {string} [cause]
   */
  const setStale = (isStale, cause = "The server cannot be reached.") => {
    if (!isStale) currentAt = new Date();
    const text = isStale
      ? `Not current. ${cause} This is the state at ${currentAt.toLocaleTimeString()}. Retrying.`
      : "";
    if (element.textContent !== text) element.textContent = text;
  };
  return { element, setStale };
}

/**
 * Wraps `content`, and calls `load` periodically. `content` is hidden until `load` has succeeded,
 * and is marked as stale during an outage.
 * @param {HTMLElement} content
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} load
 * @param {number} [intervalMs]
 */
export function createPollingView(content, signal, load, intervalMs = POLL_INTERVAL_MS) {
  const [notice, placeholder] = [createStaleNotice(), h("div", h("p.loading", "Loading…"))];
  const container = h("div.polling-view", notice.element, placeholder, h("div.content", content));
  /** @param {"loading" | "current" | "stale" | "unknown" | "failed"} state */
  const setState = (state) => {
    container.dataset.state = state;
    container.ariaBusy = state === "loading" ? "true" : null;
  };
  /** @param {string} cause */
  const showOutage = (cause) => {
    const hasContent = !placeholder.isConnected;
    setState(hasContent ? "stale" : "unknown");
    if (hasContent) notice.setStale(true, cause);
    else placeholder.replaceChildren(createEmptyState("alert", "Unknown", `${cause} Retrying.`));
  };
  const errorController = new AbortController();
  setState("loading");
  pollServer(intervalMs, AbortSignal.any([signal, errorController.signal]), async () => {
    const timer = setTimeout(() => showOutage("The server is not responding."), SLOW_LOAD_MS);
    try {
      await load();
      placeholder.remove();
      notice.setStale(false);
      setState("current");
    } catch (error) {
      if (isTransient(error)) return showOutage(formatError(error));
      errorController.abort();
      container.replaceChildren(createErrorState(error));
      setState("failed");
    } finally {
      clearTimeout(timer);
    }
  });
  return container;
}
