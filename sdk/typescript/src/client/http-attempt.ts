// One HTTP request for an RPC, without retries.

import { buildRpcError, type RpcError } from "./errors.ts";

/** A server sends a keep-alive after 2 s without output. */
const STREAM_IDLE_TIMEOUT_MS = 15_000;
const PROXY_ERROR_CODES: Record<number, string> = {
  429: "RESOURCE_EXHAUSTED",
  502: "UNAVAILABLE",
  503: "UNAVAILABLE",
  504: "UNAVAILABLE",
};

export interface HttpRequest {
  fetch: typeof fetch;
  url: URL;
  headers: Headers;
  body: string | Uint8Array<ArrayBuffer>;
  signal: AbortSignal | undefined;
  /** For the response's headers, and for the body of a unary response. */
  timeoutMs: number | undefined;
}

interface WireError {
  code: string;
  reason: string;
  message: string;
  metadata: Record<string, string>;
  retry_after_ms?: number;
}

class Attempt {
  readonly #request: HttpRequest;
  readonly #controller = new AbortController();

  constructor(request: HttpRequest) {
    this.#request = request;
  }

  /** Returns a successful response, whose body has not been read. */
  async send(): Promise<Response> {
    const { fetch, url, headers, body, signal: callerSignal, timeoutMs } = this.#request;
    const signal = AbortSignal.any([this.#controller.signal, callerSignal ?? []].flat());
    const init = { method: "POST", headers, body, signal };
    const response = await this.waitFor(fetch(url, init), timeoutMs);
    if (response.ok) return response;
    const message = `${url.href} responded with HTTP ${response.status}`;
    throw (
      parseError(await this.waitFor(response.text(), timeoutMs)) ??
      buildRpcError(message, PROXY_ERROR_CODES[response.status] ?? "UNKNOWN")
    );
  }

  /** Converts a network failure or a timeout of `operation` to `UnavailableError`. */
  async waitFor<T>(operation: Promise<T>, timeoutMs: number | undefined): Promise<T> {
    const abort = () => {
      this.#controller.abort(new Error(`no response for ${timeoutMs ?? 0} ms`));
    };
    const timer = timeoutMs === undefined ? undefined : setTimeout(abort, timeoutMs);
    try {
      return await operation;
    } catch (cause) {
      this.#request.signal?.throwIfAborted();
      throw this.buildUnavailableError(describeError(cause), { cause });
    } finally {
      clearTimeout(timer);
    }
  }

  buildUnavailableError(description: string, options?: ErrorOptions): RpcError {
    const message = `${this.#request.url.href}: ${description}`;
    return buildRpcError(message, "UNAVAILABLE", undefined, options);
  }

  close(): void {
    this.#controller.abort();
  }
}

/** `fetch` in Node.js has the system's error as its cause. */
function describeError(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  return error.cause instanceof Error && error.cause.message ? error.cause.message : error.message;
}

/** Returns `undefined` if `body` is not an error of the HTTP API, such as a proxy's page. */
function parseError(body: string): RpcError | undefined {
  try {
    const { code, reason, message, metadata, retry_after_ms } = (
      JSON.parse(body) as { error: WireError }
    ).error;
    const options = { metadata, retryAfterMs: retry_after_ms };
    if (typeof code === "string") return buildRpcError(message, code, reason || undefined, options);
  } catch {
    // The caller reports the HTTP status instead.
  }
  return undefined;
}

function checkMediaType({ url }: HttpRequest, response: Response, expected: string): void {
  const contentType = response.headers.get("content-type") ?? "no content type";
  if (!contentType.startsWith(expected)) {
    throw buildRpcError(`${url.href} responded with ${contentType}, not ${expected}`, "UNKNOWN");
  }
}

export async function fetchMessage(request: HttpRequest): Promise<unknown> {
  const attempt = new Attempt(request);
  const response = await attempt.send();
  const body = await attempt.waitFor(response.text(), request.timeoutMs);
  checkMediaType(request, response, "application/json");
  return JSON.parse(body);
}

/** Yields the messages of a server stream. Each is a server-sent event with one `data` line. */
export async function* fetchStream(request: HttpRequest): AsyncGenerator<unknown, void> {
  const attempt = new Attempt(request);
  try {
    const response = await attempt.send();
    checkMediaType(request, response, "text/event-stream");
    let eventType = "";
    for await (const line of readLines(attempt, response)) {
      if (line === "") eventType = "";
      if (line.startsWith("event:")) eventType = line.slice("event:".length).trim();
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length);
      if (eventType === "end") return;
      if (eventType === "error") throw parseError(data) ?? buildRpcError(data, "UNKNOWN");
      request.signal?.throwIfAborted();
      yield JSON.parse(data);
    }
    throw attempt.buildUnavailableError("the stream was interrupted");
  } finally {
    attempt.close();
  }
}

async function* readLines(attempt: Attempt, response: Response): AsyncGenerator<string, void> {
  // Some browsers cannot iterate over a `ReadableStream`.
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (reader) {
    const { done, value } = await attempt.waitFor(reader.read(), STREAM_IDLE_TIMEOUT_MS);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = partialLine + (lines[0] ?? "");
    partialLine = lines.pop() ?? "";
    yield* lines;
  }
}
