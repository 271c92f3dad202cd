/** Runs the commands of one native worker on the event loop. */

import { AsyncLocalStorage } from "node:async_hooks";
import { setImmediate } from "node:timers";

import type { Connection } from "../connection.ts";
import { encodeError, type ErrorDecoder } from "../error-codec.ts";
import { RunParkedError } from "../errors.ts";
import { dumpJson } from "../json.ts";
import type { ModelRequest } from "../model.ts";
import { loadNativeModule, type NativeWorker } from "../native.ts";
import type { DeclaredFunction, Provider, Registry } from "../registry.ts";
import { currentScope } from "../scope.ts";
import { encodeValue } from "../value-codec.ts";
import type {
  Command,
  LogCommand,
  RunStepCommand,
  RunTaskCommand,
  StartCommand,
} from "./commands.ts";
import { callProvider, callTool, runInstance } from "./handlers.ts";
import { Instance } from "./instance.ts";
import { ParkedRuns } from "./parked-runs.ts";
import { Task } from "./task.ts";

export interface WorkerSettings {
  name: string;
  capacity: number;
  cachedRuns: number;
  transcriptCacheBytes: number | undefined;
  forceReplay: boolean;
  leaseTtlMs: number;
  graceMs: number;
  errorDecoder: ErrorDecoder;
  /** For the names that the app has declared no provider for. */
  defaultProviders: ReadonlyMap<string, Provider>;
}

/** Returns the JSON of the call's value. */
type TaskHandler = (command: RunTaskCommand, task: Task) => Promise<string>;

/** A worker outlives the call that starts it, and must not carry that call's context. */
const runInModuleContext = AsyncLocalStorage.snapshot();

function getRequired<K, V>(map: ReadonlyMap<K, V>, key: K): V {
  const value = map.get(key);
  if (!value) throw new Error(`a command of the native worker has the unknown id ${String(key)}`);
  return value;
}

export class Worker {
  readonly registryVersion: number;
  readonly parkedRuns: ParkedRuns;
  /** Settles once the server has stored the declarations. */
  readonly started: Promise<void>;
  readonly #connection: Connection;
  readonly #settings: WorkerSettings;
  readonly #native: NativeWorker;
  readonly #functions: ReadonlyMap<string, DeclaredFunction>;
  readonly #handlers = new Map<number, TaskHandler>();
  readonly #instances = new Map<number, Instance>();
  readonly #runningSteps = new Map<number, Task>();
  readonly #runningTasks = new Map<number, Task>();
  readonly #busyInstances = new Set<Instance>();
  readonly #drainController = new AbortController();
  #pendingFlush: NodeJS.Immediate | undefined;

  constructor(
    connection: Connection,
    registry: Registry,
    settings: WorkerSettings,
    parkedRuns = new ParkedRuns(connection.client),
  ) {
    this.#connection = connection;
    this.#settings = settings;
    this.registryVersion = registry.version;
    this.parkedRuns = parkedRuns;
    this.#functions = new Map(registry.functions);
    const { Worker: NativeWorker } = loadNativeModule();
    this.#native = runInModuleContext(
      () => new NativeWorker(Worker.#buildNotify(new WeakRef(this))),
    );
    this.started = this.#start(this.#buildDeclarations(registry));
  }

  /** The native worker keeps its callback alive, so a strong reference would be an uncollectable cycle. */
  static #buildNotify(reference: WeakRef<Worker>): () => void {
    return () => {
      const worker = reference.deref();
      if (worker) worker.#runCommands();
    };
  }

  get callCount(): number {
    return this.#runningSteps.size + this.#runningTasks.size;
  }

  /** Rejects if a server refuses the worker. It does not keep the process alive. */
  async waitUntilStopped(): Promise<void> {
    await this.started;
    const options = { signal: this.#drainController.signal, isBackground: true };
    await this.#connection.operations.run(this.#native.waitUntilStopped(), options);
  }

  /** Lets the calls in flight finish, for at most the grace period. */
  async drain(): Promise<void> {
    this.#drainController.abort(new Error("the app's worker has been stopped"));
    await this.#connection.operations.run(this.#native.drain(this.#settings.graceMs));
    for (const instance of this.#instances.values()) instance.stop();
    for (const task of this.#runningSteps.values()) task.abort();
    for (const task of this.#runningTasks.values()) task.abort();
  }

  async #start(declarations: string): Promise<void> {
    const operation = this.#native.start(await this.#connection.getNativeClient(), declarations);
    await this.#connection.operations.run(operation, { signal: this.#drainController.signal });
  }

  #addHandler(handler: TaskHandler): number {
    return this.#handlers.set(this.#handlers.size, handler).size - 1;
  }

  #buildDeclarations(registry: Registry): string {
    const { name, capacity, cachedRuns, forceReplay, leaseTtlMs } = this.#settings;
    const providers = new Map([...this.#settings.defaultProviders, ...registry.providers]);
    return dumpJson({
      name,
      capacity,
      cached_runs: cachedRuns,
      transcript_cache_bytes: this.#settings.transcriptCacheBytes,
      force_replay: forceReplay,
      lease_ttl_ms: leaseTtlMs,
      agents: registry.buildDefinitions(),
      functions: [...this.#functions.keys()],
      tools: Array.from(registry.tools.values(), (tool) => ({
        declaration: { ...tool.declaration, lease_ttl_ms: leaseTtlMs },
        handler: this.#addHandler((command, task) => callTool(tool, command.input, task)),
      })),
      providers: Array.from(providers, ([name, provider]) => ({
        name,
        handler: this.#addHandler((command, task) => this.#callProvider(provider, command, task)),
      })),
    });
  }

  #callProvider(provider: Provider, command: RunTaskCommand, task: Task): Promise<string> {
    const input = command.input as { request: ModelRequest; max_output_tokens: number | null };
    const buildPush = (isReasoning: boolean) => (text: string) => {
      this.#native.pushDelta(command.task, text, isReasoning);
    };
    const call = {
      request: input.request,
      maxOutputTokens: input.max_output_tokens,
      pushText: buildPush(false),
      pushReasoning: buildPush(true),
    };
    return callProvider(provider, call, task);
  }

  #runCommands(): void {
    for (const command of JSON.parse(this.#native.takeCommands()) as Command[]) {
      switch (command.type) {
        case "resolve":
          this.#instances.get(command.instance)?.resolveRequest(command);
          break;
        case "run_step":
          void this.#runStep(command);
          this.#scheduleFlush();
          break;
        case "start":
          this.#startInstance(command);
          break;
        case "stop":
          this.#instances.get(command.instance)?.stop();
          this.#instances.delete(command.instance);
          break;
        case "run_task":
          void this.#runTask(command);
          break;
        case "cancel_step":
          this.#runningSteps.get(command.task)?.abort();
          this.#runningSteps.delete(command.task);
          break;
        case "cancel_task":
          this.#runningTasks.get(command.task)?.abort();
          this.#runningTasks.delete(command.task);
          break;
        case "log":
          this.#logEvent(command);
      }
    }
  }

  readonly #scheduleIdleReport = (instance: Instance): void => {
    this.#busyInstances.add(instance);
    this.#scheduleFlush();
  };

  #scheduleFlush(): void {
    this.#pendingFlush ??= setImmediate(this.#flush);
  }

  /** An immediate runs after all promise callbacks, so each function is then blocked. */
  readonly #flush = (): void => {
    this.#pendingFlush = undefined;
    for (const instance of this.#busyInstances) instance.reportIdle();
    this.#busyInstances.clear();
    this.#native.flush();
  };

  #startInstance(command: StartCommand): void {
    const instance = new Instance(this.#native, command, this.#scheduleIdleReport);
    this.#instances.set(command.instance, instance);
    this.parkedRuns.clearErrors(command.run_id);
    const declared = getRequired(this.#functions, command.agent);
    void runInstance(instance, declared, this.#settings.errorDecoder);
  }

  async #runStep(command: RunStepCommand): Promise<void> {
    const instance = getRequired(this.#instances, command.instance);
    const step = getRequired(instance.steps, command.handle);
    const task = new Task(this.#connection.client, instance.start, command);
    this.#runningSteps.set(command.task, task);
    try {
      const value = await step.runInAsyncScope(() =>
        currentScope.run({ task }, () => step.run(command, task)),
      );
      this.#native.finishStep(command.task, `{"value":${encodeValue(value)}}`);
    } catch (error) {
      this.#native.finishStep(command.task, dumpJson({ error: encodeError(error) }));
    }
    this.#runningSteps.delete(command.task);
    this.#scheduleFlush();
  }

  async #runTask(command: RunTaskCommand): Promise<void> {
    const handler = getRequired(this.#handlers, command.handler);
    const task = new Task(this.#connection.client, command, command);
    this.#runningTasks.set(command.task, task);
    try {
      const value = await currentScope.run({ task }, handler, command, task);
      this.#native.finishTask(command.task, `{"value":${value}}`);
    } catch (error) {
      this.#native.finishTask(command.task, dumpJson({ error: encodeError(error) }));
    }
    this.#runningTasks.delete(command.task);
  }

  #logEvent({ fields: { message, ...fields }, is_copy: isCopy }: LogCommand): void {
    if (!isCopy) console.warn("runlog: %s: %j", message, fields);
    // In a cluster, a deploy may still resume the run, so its callers keep waiting.
    if (message === "a run is parked" && this.#connection.isEmbedded) {
      void this.parkedRuns.addError(new RunParkedError(fields.run_id ?? "", fields.failure ?? ""));
    }
  }
}
