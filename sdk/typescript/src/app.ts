/** An application: its tools, agents and durable functions, and the worker that serves them. */

import { randomUUID } from "node:crypto";
import { hostname } from "node:os";

import type { StandardSchemaV1 } from "@standard-schema/spec";

import {
  type Client,
  convertToMilliseconds,
  type Outcome,
  type Run,
  type StartOptions,
} from "./client/index.ts";
import { Connection, type ConnectionOptions } from "./connection.ts";
import type { Context } from "./context.ts";
import { type ErrorClass, ErrorDecoder } from "./error-codec.ts";
import { keepProcessAlive } from "./operations.ts";
import { checkOptionNames } from "./options.ts";
import {
  type Agent,
  type AgentFields,
  getName,
  type Provider,
  Registry,
  type Tool,
  type ToolOptions,
} from "./registry.ts";
import { Runtime } from "./runtime.ts";
import type { JsonSchema, Schema } from "./schema.ts";
import type { Task } from "./worker/task.ts";

export interface AppOptions extends ConnectionOptions {
  /** Logged with each call that this process makes. The default is the host's name. */
  name?: string;
  /** The most calls and function events to handle at once. The default is 256. */
  capacity?: number;
  /** How many waiting functions to keep in memory. Others are replayed. The default is 10,000. */
  cachedRuns?: number;
  /** The size of the transcript cache of providers. The default is 64 MiB. */
  transcriptCacheBytes?: number;
  /** How long this process may be unreachable before its calls count as lost. */
  leaseTtlMs?: number;
  /** How long the calls in flight may take to finish when the app closes. The default is 25 s. */
  graceMs?: number;
  /** With `false`, the program calls `close` itself on SIGINT and SIGTERM. */
  handleSignals?: boolean;
  /** Your own classes that a logged error is restored to, so that `instanceof` recognizes it. */
  errorClasses?: readonly ErrorClass[];
}

const APP_OPTION_NAMES = [
  ...["server", "data", "config", "token", "tenant", "user", "caCert", "retryTimeoutMs", "name"],
  ...["capacity", "cachedRuns", "transcriptCacheBytes", "leaseTtlMs", "graceMs", "handleSignals"],
  "errorClasses",
];
const CLUSTER_LEASE_TTL_MS = 15_000;
/** No network lies between a worker and the embedded server, and a restart waits for old leases. */
const EMBEDDED_LEASE_TTL_MS = 3_000;

/** An outcome whose `unwrap` has the type of a function's result. */
export type TypedOutcome<Output> = Omit<Outcome, "unwrap"> & { unwrap(): Output };

type FunctionBody<Input, Output> = (context: Context, input: Input) => Output;

/** Declares tools, agents and durable functions, and runs them. The first run starts it. */
export class App implements AsyncDisposable {
  /** @internal */
  readonly registry = new Registry();
  /** @internal */
  runtime: Runtime;

  constructor(options: AppOptions = {}) {
    checkOptionNames("App", options, APP_OPTION_NAMES);
    const connection = new Connection(options);
    const defaultLeaseTtlMs = connection.isEmbedded ? EMBEDDED_LEASE_TTL_MS : CLUSTER_LEASE_TTL_MS;
    const settings = {
      name: options.name ?? hostname(),
      capacity: options.capacity ?? 256,
      cachedRuns: options.cachedRuns ?? 10_000,
      transcriptCacheBytes: options.transcriptCacheBytes,
      forceReplay: false,
      leaseTtlMs: convertToMilliseconds(options.leaseTtlMs ?? defaultLeaseTtlMs, "leaseTtlMs"),
      graceMs: Math.min(convertToMilliseconds(options.graceMs ?? 25_000, "graceMs"), 2 ** 32 - 1),
      errorDecoder: new ErrorDecoder(options.errorClasses ?? []),
      defaultProviders: new Map(),
    };
    this.runtime = new Runtime(connection, this.registry, settings, options.handleSignals ?? true);
  }

  /** A client on the app's connection. */
  get client(): Client {
    return this.runtime.connection.client;
  }

  /** Declares a tool. `input` describes its arguments to the model, and validates them. */
  tool<Input, Parsed, Output>(
    name: string,
    options: ToolOptions & { input: Schema<Input, Parsed> },
    execute: (input: Parsed, task: Task) => Output,
  ): Tool<Input, Awaited<Output>>;
  tool<Output, Input = Record<string, unknown>>(
    name: string,
    options: ToolOptions & { input?: JsonSchema },
    execute: (input: Input, task: Task) => Output,
  ): Tool<Input, Awaited<Output>>;
  tool(
    name: string,
    options: ToolOptions & { input?: Schema | JsonSchema },
    execute: (input: never, task: Task) => unknown,
  ): Tool {
    this.registry.addTool(name, options, execute);
    return { kind: "tool", name };
  }

  /** Declares an agent that the server runs. Declare it after the agents that it names. */
  agent(name: string, fields: AgentFields): Agent {
    this.registry.addAgent(name, fields);
    return { kind: "agent", name };
  }

  /** Declares a durable function. By default it may call every tool of the app. */
  function<Input, Output>(
    name: string,
    execute: FunctionBody<Input, Output>,
  ): Agent<Input, Awaited<Output>>;
  function<Input, Parsed, Output>(
    name: string,
    options: AgentFields & { input: StandardSchemaV1<Input, Parsed> },
    execute: FunctionBody<Parsed, Output>,
  ): Agent<Input, Awaited<Output>>;
  function<Input, Output>(
    name: string,
    options: AgentFields & { input?: undefined },
    execute: FunctionBody<Input, Output>,
  ): Agent<Input, Awaited<Output>>;
  function(
    name: string,
    options: (AgentFields & { input?: StandardSchemaV1 }) | FunctionBody<never, unknown>,
    execute?: FunctionBody<never, unknown>,
  ): Agent {
    if (typeof options === "function") return this.function(name, {}, options);
    const { input, ...fields } = options;
    this.registry.addFunction(name, fields, {
      input,
      execute: execute as FunctionBody<never, unknown>,
    });
    return { kind: "agent", name };
  }

  /** Declares a function that serves the models `<name>/*`. */
  provider(name: string, provider: Provider): void {
    this.registry.addProvider(name, provider);
  }

  /**
   * Starts a run, or continues the one with `runId`, and waits for its outcome. A string as `input`
   * stands for `{task: input}`. On the embedded store, it rejects if the run is parked.
   */
  async run<Input, Output>(
    agent: Agent<Input, Output> | string,
    input?: NoInfer<Input> | string,
    options: StartOptions = {},
  ): Promise<TypedOutcome<Output>> {
    const [name, runId] = [getName(agent), options.runId ?? randomUUID()];
    const { parkedRuns } = await this.runtime.startWorker();
    const outcome = await parkedRuns.watchRun(runId, (parked) => {
      const signal = options.signal ? AbortSignal.any([options.signal, parked]) : parked;
      return this.client.run(name, input, { ...options, runId, signal });
    });
    return this.attachError(outcome);
  }

  /** Starts a run, and returns a handle on it. */
  async start<Input>(
    agent: Agent<Input> | string,
    input?: NoInfer<Input> | string,
    options: StartOptions = {},
  ): Promise<Run> {
    const name = getName(agent);
    await this.runtime.startWorker();
    return this.client.start(name, input, options);
  }

  /** Serves in the background, such as beside a web server. It does not keep the process alive. */
  async open(): Promise<void> {
    await this.runtime.startWorker();
  }

  /** Serves until `close`, SIGTERM or ctrl-c, and then drains. */
  async serve(): Promise<void> {
    const keepAlive = keepProcessAlive();
    await this.runtime.waitUntilClosed().finally(keepAlive[Symbol.dispose]);
  }

  /** Lets the calls in flight finish, and releases the store. A later run starts it again. */
  close(): Promise<void> {
    return this.runtime.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /**
   * Makes `unwrap` throw the error that ended the run's function.
   * @internal
   */
  attachError<Output>(outcome: Outcome): TypedOutcome<Output> {
    const error = this.runtime.settings.errorDecoder.decodeOutcomeError(
      outcome.kind,
      outcome.value,
    );
    if (error) {
      Object.defineProperty(outcome, "unwrap", {
        value: () => {
          throw error;
        },
      });
    }
    return outcome as TypedOutcome<Output>;
  }
}
