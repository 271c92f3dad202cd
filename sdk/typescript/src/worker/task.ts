import type { Client } from "../client/index.ts";
import type { AttemptFields, RunFields } from "./commands.ts";

/** One attempt at one call of a tool, a step or a provider. */
export class Task {
  readonly runId: string;
  readonly tenant: string;
  readonly meta: Readonly<Record<string, unknown>>;
  /** On whose behalf the run acts. Empty if on nobody's. */
  readonly user: string;
  /** From 1. */
  readonly attempt: number;
  /** The same for every attempt at this call, and different for every other call. */
  readonly idempotencyKey: string;
  readonly traceparent: string;
  readonly tracestate: string;
  readonly #appClient: Client;
  /** Created on demand, since that costs more than the rest of a step. */
  #abortController: AbortController | undefined;

  /** @internal */
  constructor(appClient: Client, run: RunFields, attempt: AttemptFields) {
    this.#appClient = appClient;
    this.runId = run.run_id;
    this.tenant = run.tenant;
    this.meta = run.meta;
    this.user = attempt.user;
    this.attempt = attempt.attempt;
    this.idempotencyKey = attempt.idempotency_key;
    this.traceparent = attempt.traceparent ?? "";
    this.tracestate = attempt.tracestate ?? "";
  }

  /** Aborted after a timeout or a cancel. The call's result is then ignored. */
  get signal(): AbortSignal {
    return (this.#abortController ??= new AbortController()).signal;
  }

  /** The app's client, in this call's tenant and trace. */
  get client(): Client {
    const client = this.#appClient.forTenant(this.tenant);
    return this.traceparent ? client.withTrace(this.traceparent, this.tracestate) : client;
  }

  /** @internal */
  abort(): void {
    (this.#abortController ??= new AbortController()).abort();
  }
}
