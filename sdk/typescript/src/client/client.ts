import { RpcMethods } from "./gen/methods.ts";
import type * as v1 from "./gen/v1.ts";
import { type HttpOptions, HttpTransport } from "./http-transport.ts";
import {
  type BudgetOptions,
  buildRequestFields,
  buildStartRequest,
  type Priority,
  type StartOptions,
} from "./options.ts";
import { Outcome } from "./outcome.ts";
import type { CallOptions } from "./rpc-caller.ts";
import { extractRun, Run } from "./run.ts";
import { Session } from "./session.ts";
import { sleep } from "./sleep.ts";
import type { Identity, Transport } from "./transport.ts";

/** The server answers a start as soon as its run ends, which saves a short run a second request. */
const START_WAIT_MS = 1_000;
const MIN_POLL_INTERVAL_MS = 10;
const MAX_POLL_INTERVAL_MS = 500;

export interface ClientOptions extends HttpOptions {
  tenant?: string | undefined;
  /** Restricts the client to this user's runs. */
  user?: string | undefined;
}

/** The limits apply to all of the session's turns together. */
export interface SessionOptions extends BudgetOptions, CallOptions {
  sessionId?: string | undefined;
  user?: string | undefined;
  title?: string | undefined;
  priority?: Priority | undefined;
  labels?: Record<string, string> | undefined;
}

/** A client with a method for each RPC. It retries and changes servers by itself. */
export class Client extends RpcMethods {
  /** `server` is one URL, or several that share a store. */
  constructor(server: string | readonly string[], options?: ClientOptions);
  constructor(transport: Transport, identity?: Identity);
  constructor(server: string | readonly string[] | Transport, options: ClientOptions = {}) {
    if (isTransport(server)) {
      super(server, options as Identity);
    } else {
      const { tenant, user, ...httpOptions } = options;
      super(new HttpTransport([server].flat(), httpOptions), { tenant, user });
    }
  }

  /** A copy of this client that acts in `tenant`. */
  forTenant(tenant: string): Client {
    return this.#replaceIdentity({ tenant });
  }

  /** A copy of this client that acts as `user`, and reaches only that user's runs. */
  forUser(user: string): Client {
    return this.#replaceIdentity({ user });
  }

  /** A copy of this client with another bearer token. */
  withToken(token: string): Client {
    return this.#replaceIdentity({ token });
  }

  /** A copy of this client whose runs join a W3C trace. */
  withTrace(traceparent: string, tracestate = ""): Client {
    return this.#replaceIdentity({ traceparent, tracestate });
  }

  /** Starts a run. A string as `input` stands for `{task: input}`. */
  async start(agent: string, input?: unknown, options?: StartOptions): Promise<Run> {
    const response = await this.startRun(buildStartRequest(agent, input, options), options);
    return this.attach(extractRun(response).runId);
  }

  /** Starts a run and waits for its outcome. */
  async run(agent: string, input?: unknown, options?: StartOptions): Promise<Outcome> {
    const request = { ...buildStartRequest(agent, input, options), waitMs: START_WAIT_MS };
    const state = extractRun(await this.startRun(request, options));
    return state.outcome ? new Outcome(state) : this.attach(state.runId).result(options);
  }

  /** A handle on an existing run. This makes no call. */
  attach(runId: string): Run {
    return new Run(this, runId);
  }

  /** Creates a conversation, or returns the one that has `sessionId` and these settings. */
  async openSession(agent: string, options: SessionOptions = {}): Promise<Session> {
    const response = await this.createSession({ ...buildRequestFields(options), agent }, options);
    return new Session(this, extractRun(response.session).runId);
  }

  /** Waits for a bulk operation to end, and returns its final state. */
  async waitForBulkOperation(
    operationId: string,
    options?: CallOptions,
  ): Promise<v1.BulkOperation> {
    for (let intervalMs = MIN_POLL_INTERVAL_MS; ; intervalMs *= 2) {
      const { operation } = await this.getBulkOperation({ operationId }, options);
      if (operation?.endedAt) return operation;
      await sleep(Math.min(intervalMs, MAX_POLL_INTERVAL_MS), options?.signal);
    }
  }

  #replaceIdentity(changes: Identity): Client {
    // A missing user or token would leave the copy with this client's wider access.
    for (const [name, value] of Object.entries(changes)) {
      if (typeof value !== "string" || (value === "" && name !== "tracestate")) {
        throw new TypeError(`${name} must be a non-empty string`);
      }
    }
    const { transport, identity } = this.getConnection();
    return new Client(transport, { ...identity, ...changes });
  }
}

function isTransport(server: unknown): server is Transport {
  return server instanceof Object && "stream" in server;
}
