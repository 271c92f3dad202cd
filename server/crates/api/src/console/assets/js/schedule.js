// Periodic and throttled callbacks. A hidden tab sends no requests.

/** A poll waits this many times the duration of its last call, up to `MAX_BACKOFF_MS`. */
const BACKOFF_FACTOR = 5;
const MAX_BACKOFF_MS = 10_000;

const refreshEvents = new EventTarget();

/** @param {number} ms */
export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

export async function waitUntilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => {
      document.addEventListener("visibilitychange", resolve, { once: true });
    });
  }
}

/**
 * Runs `callback` now, and again `ms` after each completion, until `signal` is aborted.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @param {() => Promise<void> | void} callback
 */
export async function runPeriodically(ms, signal, callback) {
  while (!signal.aborted) {
    await callback();
    await sleep(ms);
    await waitUntilVisible();
  }
}

/** Makes each `pollServer` call its callback as soon as possible. */
export function requestRefresh() {
  refreshEvents.dispatchEvent(new Event("refresh"));
}

/**
 * As `runPeriodically`, but less often if `callback` is slow, and sooner after `requestRefresh`.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} callback
 */
export async function pollServer(ms, signal, callback) {
  let nextPoll = Promise.withResolvers();
  refreshEvents.addEventListener("refresh", () => nextPoll.resolve(null), { signal });
  while (!signal.aborted) {
    const startTime = performance.now();
    await callback();
    const backoffMs = Math.min(MAX_BACKOFF_MS, BACKOFF_FACTOR * (performance.now() - startTime));
    await Promise.race([nextPoll.promise, sleep(Math.max(ms, backoffMs))]);
    await waitUntilVisible();
    nextPoll = Promise.withResolvers();
  }
}

/**
 * Returns a function that schedules `callback`, which runs at most once every `ms`.
 * @param {number} ms
 * @param {() => Promise<void> | void} callback
 */
export function throttle(ms, callback) {
  let [isPending, isRunning] = [false, false];
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isPending) {
        isPending = false;
        await callback();
        await sleep(ms);
      }
    } finally {
      isRunning = false;
    }
  };
}
