/** Whom a call acts for, and the W3C trace that it belongs to. */
export interface Identity {
  token?: string | undefined;
  tenant?: string | undefined;
  user?: string | undefined;
  traceparent?: string | undefined;
  tracestate?: string | undefined;
}

export interface TransportOptions {
  signal?: AbortSignal | undefined;
  identity: Identity;
}

/**
 * Carries RPCs, whose messages are the JSON of the HTTP API. It retries calls, resumes streams, and
 * transfers large payloads. The `chunk` of an upload's request is a `Uint8Array` with all its bytes.
 */
export interface Transport {
  call(method: string, request: object, options: TransportOptions): Promise<unknown>;
  stream(method: string, request: object, options: TransportOptions): AsyncIterable<unknown>;
}
