// The client of the server's HTTP API.

import { getToken } from "./credential.js";
import { parseLosslessJson } from "./format.js";
import { sleep, waitUntilVisible } from "./schedule.js";

/** @import { Paged, Responses } from "./types.js" */

/** Longer than the 10 s for which the server retries a transaction, so that its error arrives. */
const TIMEOUT_MS = 15_000;
/** The server sends a keep-alive at least every 2 s. */
const IDLE_TIMEOUT_MS = 10_000;
const RECONNECT_DELAY_MS = 1000;

/** Fires `unauthenticated` when the server rejects the credential. */
export const connectionEvents = new EventTarget();

export class ApiError extends Error {
  /** @param {{status: number, message: string, reason?: string}} error */
  constructor({ status, message, reason = "" }) {
    super(message);
    /** The HTTP status, or 0 if there was no complete response. */
    this.status = status;
    this.reason = reason;
  }
}

/**
 * Whether the request that failed with `error` may have taken effect.
 * @param {unknown} error
 */
export function isIndeterminate(error) {
  return error instanceof ApiError && [0, 502, 503, 504].includes(error.status);
}

/**
 * Whether the same call may succeed later.
 * @param {unknown} error
 */
export function isTransient(error) {
  return isIndeterminate(error) || (error instanceof ApiError && error.status === 429);
}

/** @param {ConstructorParameters<typeof ApiError>[0]} error */
function createApiError(error) {
  if (error.status === 401) connectionEvents.dispatchEvent(new Event("unauthenticated"));
  return new ApiError(error);
}

/**
 * @param {unknown} [cause] The reason of an abort, or a network error.
 * @returns {never}
 */
function throwConnectionError(cause) {
  if (cause instanceof ApiError) throw cause;
  throw new ApiError({ status: 0, message: "The server cannot be reached." });
}

/**
 * Awaits `promise`, and aborts `controller` if that takes longer than `timeoutMs`.
 * @template Value
 * @param {Promise<Value>} promise
 * @param {AbortController} controller
 * @param {number} timeoutMs
 */
async function awaitWithTimeout(promise, controller, timeoutMs) {
  const message = `The server did not respond within ${timeoutMs / 1000} s.`;
  const timer = setTimeout(() => controller.abort(new ApiError({ status: 0, message })), timeoutMs);
  try {
    return await promise;
  } catch (cause) {
    throwConnectionError(controller.signal.reason ?? cause);
  } finally {
    clearTimeout(timer);
  }
}

/**
 * @param {keyof Responses} rpc
 * @param {object} request
 * @param {(AbortSignal | undefined)[]} signals
 */
async function postRequest(rpc, request, signals) {
  const headers = new Headers({ "content-type": "application/json" });
  const [bearer, tenant] = [getToken(), new URLSearchParams(location.search).get("tenant")];
  if (bearer) headers.set("authorization", `Bearer ${bearer}`);
  if (tenant) headers.set("runlog-tenant", encodeURIComponent(tenant));
  const signal = AbortSignal.any(signals.filter((candidate) => candidate !== undefined));
  const body = JSON.stringify(request);
  const response = await fetch(`v1/${rpc}`, { method: "POST", headers, body, signal });
  if (response.ok) return response;
  const { status } = response;
  const errorBody = await response.json().catch(() => null);
  // A proxy's error response has another format.
  const fallback = { status, message: `The server returned HTTP ${status}.` };
  throw createApiError(errorBody?.error?.status ? errorBody.error : fallback);
}

/**
 * @template {keyof Responses} Rpc
 * @param {Rpc} rpc
 * @param {object} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<Responses[Rpc]>}
 */
export async function callRpc(rpc, request, signal) {
  const controller = new AbortController();
  const response = postRequest(rpc, request, [controller.signal, signal]);
  const text = response.then((received) => received.text());
  return parseLosslessJson(await awaitWithTimeout(text, controller, TIMEOUT_MS));
}

/** @typedef {{[Rpc in keyof Responses]: Responses[Rpc] extends Paged ? Rpc : never}[keyof Responses]} ListRpc */

/**
 * Yields the pages of a list RPC.
 * @template {ListRpc} Rpc
 * @param {Rpc} rpc
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Responses[Rpc]>}
 */
export async function* iteratePages(rpc, request, signal) {
  let page_token = "";
  do {
    /** @type {Responses[Rpc]} */
    const page = await callRpc(rpc, { ...request, page_token }, signal);
    yield page;
    page_token = page.next_page_token;
  } while (page_token);
}

/**
 * @template {ListRpc} Rpc
 * @param {Rpc} rpc
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function fetchAllPages(rpc, request, signal) {
  /** @type {Responses[Rpc][]} */
  const pages = [];
  for await (const page of iteratePages(rpc, request, signal)) pages.push(page);
  return pages;
}

/**
 * Yields the responses of a streaming RPC. It throws unless the server ends the stream.
 * @template {keyof Responses} Rpc
 * @param {Rpc} rpc
 * @param {object} request
 * @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<Responses[Rpc]>}
 */
export async function* streamRpc(rpc, request, signal) {
  const controller = new AbortController();
  try {
    const response = postRequest(rpc, request, [controller.signal, signal]);
    const { body } = await awaitWithTimeout(response, controller, TIMEOUT_MS);
    const text = (body ?? throwConnectionError()).pipeThrough(new TextDecoderStream());
    const reader = text.getReader();
    let [partialLine, eventName] = ["", ""];
    for (;;) {
      const { value } = await awaitWithTimeout(reader.read(), controller, IDLE_TIMEOUT_MS);
      const lines = (value ?? throwConnectionError()).split("\n");
      lines[0] = partialLine + lines[0];
      partialLine = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("event:")) eventName = line.slice("event:".length).trim();
        if (!line.startsWith("data:")) continue;
        const message = parseLosslessJson(line.slice("data:".length));
        if (eventName === "end") return;
        if (eventName === "error") throw createApiError(message.error);
        yield message;
      }
    }
  } finally {
    controller.abort();
  }
}

/**
 * Reads a stream until it ends and `isComplete()`, and reconnects with a new `buildRequest()` after
 * an outage. A hidden tab closes its stream, since browsers allow six HTTP/1.1 connections per host.
 * @template {keyof Responses} Rpc
 * @param {Rpc} rpc
 * @param {() => object} buildRequest
 * @param {AbortSignal} signal
 * @param {object} listener
 * @param {(message: Responses[Rpc]) => void} listener.onMessage
 * @param {() => boolean} listener.isComplete
 * @param {(isConnected: boolean) => void} listener.onConnectionChange
 */
export async function followStream(rpc, buildRequest, signal, listener) {
  const { onMessage, isComplete, onConnectionChange } = listener;
  while (!signal.aborted) {
    await waitUntilVisible();
    const controller = new AbortController();
    const streamSignal = AbortSignal.any([signal, controller.signal]);
    document.addEventListener("visibilitychange", () => controller.abort(), {
      signal: streamSignal,
    });
    try {
      for await (const message of streamRpc(rpc, buildRequest(), streamSignal)) {
        onConnectionChange(true);
        onMessage(message);
      }
      if (isComplete()) return onConnectionChange(true);
    } catch (error) {
      if (!isTransient(error)) throw error;
      if (streamSignal.aborted) continue;
      onConnectionChange(false);
    } finally {
      controller.abort();
    }
    await sleep(RECONNECT_DELAY_MS);
  }
}

/**
 * Reads and parses event data that was too large to be sent inline.
 * @param {string} run_id
 * @param {number} seq
 */
export async function readPayload(run_id, seq) {
  const chunks = [];
  for await (const { chunk } of streamRpc("ReadPayload", { run_id, seq })) {
    chunks.push(Uint8Array.from(atob(chunk), (byte) => byte.charCodeAt(0)));
  }
  return parseLosslessJson(await new Blob(chunks).text());
}
