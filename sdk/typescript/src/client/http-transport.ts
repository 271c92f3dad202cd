// RPCs over the HTTP API, with retries, failover, resumption and the transfer of large payloads.

import { buildInvalidArgumentError, ResourceExhaustedError, UnavailableError } from "./errors.ts";
import { fetchMessage, fetchStream, type HttpRequest } from "./http-attempt.ts";
import { convertToMilliseconds, type Duration } from "./options.ts";
import { sleep } from "./sleep.ts";
import type { Transport, TransportOptions } from "./transport.ts";

const DEFAULT_RETRY_TIMEOUT_MS = 30_000;
const INITIAL_BACKOFF_MS = 20;
const MAX_BACKOFF_MS = 1_000;
const ATTEMPT_TIMEOUT_MS = 60_000;
/** A long wait is a series of requests, since proxies close a connection that stays idle. */
const MAX_WAIT_MS = 20_000;
/** Larger JSON is uploaded with `WritePayload`. */
const MAX_INLINE_BYTES = 1 << 20;

/** The field that makes each RPC idempotent. It is generated if it is empty. */
const ID_FIELDS: Record<string, string> = {
  StartRun: "run_id",
  ForkRun: "fork_id",
  SetTimer: "id",
  Signal: "id",
  StartBulkOperation: "operation_id",
  CreateSession: "session_id",
  SendMessage: "nonce",
  TriggerSchedule: "run_id",
};
/** The field that `payload_id` can replace. For `Append`, it is a field of each event. */
const PAYLOAD_FIELDS: Record<string, string> = {
  StartRun: "input",
  Signal: "data",
  Append: "data",
  SendMessage: "attachments",
};
/** Their duration depends on the amount of data. */
const UNTIMED_METHODS = ["WritePayload", "ImportRuns", "EraseRun", "EraseOwner"];
const RESUMABLE_METHODS = ["WatchRun", "SendMessage", "Subscribe"];

export interface HttpOptions {
  /** A bearer token, or a function that returns the current one for each request. */
  token?: string | (() => string | Promise<string>) | undefined;
  /** How long a call or a stream is retried after consecutive failures. The default is 30 s. */
  retryTimeoutMs?: Duration | undefined;
  fetch?: typeof fetch | undefined;
}

type WireMessage = Record<string, unknown>;

/** An event, or a call whose `arguments` are in the event at `seq`. */
interface LogEntry extends WireMessage {
  run_id: string;
  seq: number;
}

interface WireResponse extends WireMessage {
  events?: LogEntry[];
  event?: LogEntry;
  reply?: LogEntry;
  approvals?: LogEntry[];
  calls?: LogEntry[];
  run?: { outcome?: object };
}

/** A series of consecutive failures. */
interface RetryState {
  failureCount: number;
  deadline?: number;
}

export class HttpTransport implements Transport {
  readonly #servers: URL[];
  readonly #options: HttpOptions;
  readonly #retryTimeoutMs: number;
  /** Incremented at each failover. It selects the server. */
  #generation = 0;

  constructor(servers: readonly string[], options: HttpOptions) {
    if (servers.length === 0) throw new TypeError("server must have at least one URL");
    this.#servers = servers.map(parseServerUrl);
    this.#options = options;
    const { retryTimeoutMs = DEFAULT_RETRY_TIMEOUT_MS } = options;
    this.#retryTimeoutMs =
      retryTimeoutMs === Infinity
        ? Infinity
        : convertToMilliseconds(retryTimeoutMs, "retryTimeoutMs");
  }

  async call(method: string, message: object, options: TransportOptions): Promise<unknown> {
    const request = addMissingIds(method, { ...message });
    if (method === "WaitRun") return this.#waitForRun(request, options);
    const response = await this.#callWithRetries(method, request, options);
    await this.#resolveClaims(response, options);
    return response;
  }

  /** A stream that cannot resume is retried only until its first response. */
  async *stream(method: string, message: object, options: TransportOptions): AsyncGenerator {
    const request = addMissingIds(method, { ...message });
    let [retry, canRetry] = [createRetryState(), true];
    for (;;) {
      const generation = this.#generation;
      try {
        const responses = fetchStream(await this.#buildRequest(method, request, options));
        for await (const response of responses as AsyncIterable<WireResponse>) {
          await this.#resolveClaims(response, options);
          [retry, canRetry] = [createRetryState(), RESUMABLE_METHODS.includes(method)];
          const lastEvent = response.events?.at(-1);
          if (method === "Subscribe") request.cursor = response.cursor || request.cursor;
          else if (lastEvent) request.from_seq = lastEvent.seq + 1;
          yield response;
          if (response.reply) return;
        }
        if (method !== "Subscribe") return;
        throw new UnavailableError("the server ended the subscription's stream", "UNAVAILABLE");
      } catch (error) {
        if (!canRetry) throw error;
        await this.#waitForRetry(retry, generation, error, options.signal);
      }
    }
  }

  async #callWithRetries(
    method: string,
    request: WireMessage,
    options: TransportOptions,
  ): Promise<WireResponse> {
    return this.#retry(options, async () => {
      return (await fetchMessage(
        await this.#buildRequest(method, request, options),
      )) as WireResponse;
    });
  }

  async #retry<T>({ signal }: TransportOptions, makeAttempt: () => Promise<T>): Promise<T> {
    const retry = createRetryState();
    for (;;) {
      const generation = this.#generation;
      try {
        return await makeAttempt();
      } catch (error) {
        await this.#waitForRetry(retry, generation, error, signal);
      }
    }
  }

  /** Throws `error` if it is not transient, or if the retry timeout would be exceeded. */
  async #waitForRetry(
    retry: RetryState,
    generation: number,
    error: unknown,
    signal: AbortSignal | undefined,
  ): Promise<void> {
    if (!(error instanceof UnavailableError || error instanceof ResourceExhaustedError))
      throw error;
    // Concurrent calls that fail on one server cause one failover.
    if (error instanceof UnavailableError && generation === this.#generation) this.#generation++;
    const backoffMs = Math.min(INITIAL_BACKOFF_MS * 2 ** retry.failureCount++, MAX_BACKOFF_MS);
    const delayMs = (error.retryAfterMs ?? 0) + backoffMs * (0.5 + Math.random() / 2);
    retry.deadline ??= performance.now() + this.#retryTimeoutMs;
    if (performance.now() + delayMs > retry.deadline) throw error;
    await sleep(delayMs, signal);
  }

  async #waitForRun(request: WireMessage, options: TransportOptions): Promise<WireResponse> {
    let remainingMs = (request.wait_ms as number | undefined) || Infinity;
    for (;;) {
      const wait_ms = Math.min(remainingMs, MAX_WAIT_MS);
      const response = await this.#callWithRetries("WaitRun", { ...request, wait_ms }, options);
      remainingMs -= wait_ms;
      if (response.run?.outcome || remainingMs <= 0) return response;
    }
  }

  async #buildRequest(
    method: string,
    request: WireMessage,
    options: TransportOptions,
  ): Promise<HttpRequest> {
    const { signal, identity } = options;
    signal?.throwIfAborted();
    const { chunk, ...fields } = await this.#uploadPayloads(method, request, options);
    const url = new URL(`v1/${method}`, this.#servers[this.#generation % this.#servers.length]);
    const isUpload = chunk instanceof Uint8Array;
    if (isUpload) url.search = String(new URLSearchParams(fields as Record<string, string>));
    const tokenSource = identity.token ?? this.#options.token;
    const token = typeof tokenSource === "function" ? await tokenSource() : tokenSource;
    const headers = new Headers();
    for (const [name, value] of Object.entries({
      "content-type": isUpload ? "application/octet-stream" : "application/json",
      authorization: token ? `Bearer ${token}` : undefined,
      "runlog-tenant": identity.tenant,
      "runlog-user": identity.user,
      traceparent: identity.traceparent,
      tracestate: identity.tracestate,
    })) {
      if (value !== undefined) headers.set(name, value);
    }
    const body = isUpload ? (chunk as Uint8Array<ArrayBuffer>) : JSON.stringify(fields);
    const waitMs = Number(fields.wait_ms ?? 0);
    const timeoutMs =
      UNTIMED_METHODS.includes(method) || waitMs > ATTEMPT_TIMEOUT_MS
        ? undefined
        : ATTEMPT_TIMEOUT_MS + waitMs;
    return { fetch: this.#options.fetch ?? fetch, url, headers, body, signal, timeoutMs };
  }

  /** Each attempt uploads again, since one whose response was lost has consumed its upload. */
  async #uploadPayloads(
    method: string,
    request: WireMessage,
    options: TransportOptions,
  ): Promise<WireMessage> {
    const field = PAYLOAD_FIELDS[method];
    if (field === undefined) return request;
    let remainingBytes = MAX_INLINE_BYTES;
    const replacePayload = async (message: WireMessage) => {
      const chunk = new TextEncoder().encode(JSON.stringify(message[field]));
      if (chunk.length <= remainingBytes) {
        remainingBytes -= chunk.length;
        return message;
      }
      const upload = await this.#buildRequest("WritePayload", { chunk }, options);
      return { ...message, [field]: undefined, ...((await fetchMessage(upload)) as WireMessage) };
    };
    if (method !== "Append") return replacePayload(request);
    const events = [];
    for (const event of request.events as WireMessage[]) events.push(await replacePayload(event));
    return { ...request, events };
  }

  async #resolveClaims(response: WireResponse, options: TransportOptions): Promise<void> {
    for (const event of [response.events ?? [], response.event, response.reply].flat()) {
      if (!event?.claimed) continue;
      Object.assign(event, { data: await this.#downloadPayload(event, options), claimed: false });
    }
    for (const call of response.approvals ?? response.calls ?? []) {
      call.arguments ??= (await this.#downloadPayload(call, options)).arguments;
    }
  }

  #downloadPayload({ run_id, seq }: LogEntry, options: TransportOptions): Promise<WireMessage> {
    return this.#retry(options, async () => {
      const request = await this.#buildRequest("ReadPayload", { run_id, seq }, options);
      const decoder = new TextDecoder();
      let json = "";
      for await (const { chunk } of fetchStream(request) as AsyncIterable<{ chunk: string }>) {
        json += decoder.decode(Uint8Array.fromBase64(chunk), { stream: true });
      }
      return JSON.parse(json) as WireMessage;
    });
  }
}

function createRetryState(): RetryState {
  return { failureCount: 0 };
}

/** Keeps the URL's path, as the prefix of a reverse proxy. */
function parseServerUrl(server: string): URL {
  const url = URL.parse(server);
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    throw new TypeError(`server must be an http or https URL, and is ${JSON.stringify(server)}`);
  }
  if (url.username || url.password) {
    throw new TypeError("server must not contain credentials: use the option `token`");
  }
  url.pathname = url.pathname.replace(/\/?$/, "/");
  return url;
}

function addMissingIds(method: string, request: WireMessage): WireMessage {
  const field = ID_FIELDS[method];
  if (field !== undefined) request[field] ||= generateId();
  if (method === "Append") {
    const { events = [] } = request;
    if (!Array.isArray(events)) throw buildInvalidArgumentError("events must be an array");
    request.events = events.map((event: WireMessage) => ({
      ...event,
      id: event.id || generateId(),
    }));
  }
  return request;
}

/** Browsers provide `crypto.randomUUID` only to secure origins. */
function generateId(): string {
  return crypto.getRandomValues(new Uint8Array(16)).toHex();
}
