/** What a durable function can do and wait for. */

import type { StandardSchemaV1 } from "@standard-schema/spec";

import { convertToMilliseconds, type Outcome, RunFailedError } from "./client/index.ts";
import type { ErrorDecoder } from "./error-codec.ts";
import { ModelError, TimeoutError } from "./errors.ts";
import { dumpJson } from "./json.ts";
import { type Message, type ModelResponse, Reply, type ToolCall, type ToolSpec } from "./model.ts";
import { checkFunction, checkOptionNames } from "./options.ts";
import { type Agent, getName, type Tool } from "./registry.ts";
import { buildJsonSchema, type JsonSchema, type Schema, validateValue } from "./schema.ts";
import { currentScope } from "./scope.ts";
import { decodeValue, encodeValue } from "./value-codec.ts";
import type { Resolution } from "./worker/commands.ts";
import type { Instance } from "./worker/instance.ts";
import { Step } from "./worker/step.ts";
import type { Task } from "./worker/task.ts";
import { TimeoutScope } from "./worker/timeout-scope.ts";

export interface StepOptions<Arguments = Record<string, never>> {
  /** Passed to the step's function. The log shows them, and an approver may correct them. */
  arguments?: Arguments;
  /** A lost attempt, or an error with `retryable: true`, is followed by another. */
  atLeastOnce?: boolean;
  /** For `atLeastOnce`. The default is 3. */
  maxAttempts?: number;
  requiresApproval?: boolean;
  /** For one attempt. The default is 10 minutes. */
  timeoutMs?: number;
  /** Logged as the call's id. */
  key?: string;
  /** A replay matches the step by its name and `key` alone. */
  ignoreChanges?: boolean;
}

export interface AskOptions {
  /** The default is the run's model. */
  model?: string;
  system?: string;
  /** An earlier reply, whose conversation this continues. */
  after?: Reply;
  tools?: readonly (Tool | ToolSpec | string)[];
  responseSchema?: Schema | JsonSchema;
  params?: Record<string, unknown>;
  stream?: boolean;
  key?: string;
  ignoreChanges?: boolean;
}

const STEP_OPTION_NAMES = [
  ...["arguments", "atLeastOnce", "maxAttempts", "requiresApproval", "timeoutMs"],
  ...["key", "ignoreChanges"],
];
const ASK_OPTION_NAMES = [
  ...["model", "system", "after", "tools", "responseSchema", "params", "stream"],
  ...["key", "ignoreChanges"],
];

function ignoreError(): void {
  // The error is in the log.
}

/**
 * A call may fail while the function awaits another. As an unhandled rejection, that would end the
 * process in every replay.
 */
function markHandled<T>(promise: Promise<T>): Promise<T> {
  promise.catch(ignoreError);
  return promise;
}

/**
 * A durable function's only way to cause effects and to observe time. Each result is logged, and a
 * replay gives the logged result without repeating the work.
 */
export class Context {
  readonly runId: string;
  readonly tenant: string;
  /** The run's `meta`, with its `user` if it has one. */
  readonly meta: Readonly<Record<string, unknown>>;
  readonly #instance: Instance;
  readonly #errorDecoder: ErrorDecoder;

  /** @internal */
  constructor(instance: Instance, errorDecoder: ErrorDecoder) {
    this.#instance = instance;
    this.#errorDecoder = errorDecoder;
    this.runId = instance.start.run_id;
    this.tenant = instance.start.tenant;
    this.meta = instance.start.meta;
  }

  /** Whether this code has run before, for suppressing logs. Do not branch on it. */
  get isReplaying(): boolean {
    return this.#instance.latestCommand.replaying;
  }

  /** Aborted when this process drops the function, whose promises then never settle. */
  get stopSignal(): AbortSignal {
    return this.#instance.stopSignal;
  }

  /** The time of the latest result that the function has received. */
  now(): Date {
    return new Date(this.#instance.latestCommand.time_ms);
  }

  /** Calls `execute` in this process, at most once by default, and logs its result. */
  step<Result, Arguments extends object = Record<string, never>>(
    name: string,
    execute: (input: Arguments, task: Task) => Result,
    options: StepOptions<Arguments> = {},
  ): Promise<Awaited<Result>> {
    checkFunction(`step "${name}"`, execute);
    checkOptionNames("step()", options, STEP_OPTION_NAMES);
    const { timeoutMs } = options;
    const request = {
      type: "step",
      name,
      arguments: options.arguments,
      at_least_once: options.atLeastOnce,
      max_attempts: options.maxAttempts,
      requires_approval: options.requiresApproval,
      timeout_ms:
        timeoutMs === undefined ? undefined : convertToMilliseconds(timeoutMs, "timeoutMs"),
      key: options.key,
      ignore_changes: options.ignoreChanges,
    };
    const step = new Step(
      execute as (input: object, task: Task) => unknown,
      options.arguments ?? {},
    );
    return this.#request(
      request,
      (resolution) => decodeValue(this.#unwrapCall(resolution)) as Awaited<Result>,
      step,
    );
  }

  /** Calls a tool, on whichever worker serves it, under the tool's own policy. */
  call<Input, Output>(tool: Tool<Input, Output> | string, input?: NoInfer<Input>): Promise<Output> {
    const request = { type: "tool", name: getName(tool), arguments: input };
    return this.#request(request, (resolution) => this.#unwrapCall(resolution) as Output);
  }

  /** Makes a call in a model's reply, and returns the message that reports its result. */
  callForModel(call: ToolCall): Promise<Message> {
    const message = { role: "tool", tool_call_id: call.id, name: call.name } as const;
    if (typeof call.raw_arguments === "string") {
      const content = "InvalidArguments: the arguments are not a JSON object";
      return Promise.resolve({ ...message, content, is_error: true });
    }
    const request = { type: "tool", name: call.name, arguments: call.arguments, key: call.id };
    return this.#request(request, ({ value, error }) =>
      error
        ? { ...message, content: `${error.type}: ${error.message}`, is_error: true }
        : { ...message, content: typeof value === "string" ? value : dumpJson(value) },
    );
  }

  /** Calls a model through the server, which budgets, guards and retries the call. */
  ask(prompt: string | readonly Message[], options: AskOptions = {}): Promise<Reply> {
    checkOptionNames("ask()", options, ASK_OPTION_NAMES);
    const { system, responseSchema } = options;
    const messages: Message[] = [
      ...(options.after?.messages ?? []),
      ...(system === undefined ? [] : [{ role: "system", content: system } as const]),
      ...(typeof prompt === "string" ? [{ role: "user", content: prompt } as const] : prompt),
    ];
    const request = {
      type: "model",
      model: options.model,
      messages,
      tools: options.tools?.map((tool) =>
        typeof tool === "string" || "kind" in tool ? { name: getName(tool) } : tool,
      ),
      response_schema: responseSchema && buildJsonSchema("responseSchema", responseSchema),
      params: options.params,
      stream: options.stream,
      key: options.key,
      ignore_changes: options.ignoreChanges,
    };
    return this.#request(request, ({ value, error }) => {
      if (error) throw new ModelError(error.message, { type: error.type });
      return new Reply(value as ModelResponse, messages);
    });
  }

  /** Asks a person, and returns the answer. The function must be declared with `askUser: true`. */
  askUser(
    question: string,
    options: { choices?: readonly string[]; expiryMs?: number } = {},
  ): Promise<string> {
    checkOptionNames("askUser()", options, ["choices", "expiryMs"]);
    const { choices = [], expiryMs } = options;
    const expiry =
      expiryMs === undefined ? undefined : convertToMilliseconds(expiryMs, "expiryMs") / 1000;
    return this.call<object, string>("ask_user", { question, choices, expiry_s: expiry });
  }

  /** Runs one of the function's `agents` as a child run. It rejects unless that succeeds. */
  child<Input, Output>(
    agent: Agent<Input, Output> | string,
    input?: NoInfer<Input> | string,
    options: { key?: string } = {},
  ): Promise<Output> {
    checkOptionNames("child()", options, ["key"]);
    const name = getName(agent);
    const fields = typeof input === "string" ? { task: input } : input;
    const request = { type: "child", agent: name, input: fields, key: options.key };
    return this.#request(request, (resolution) => {
      const { kind, value, reason } = this.#unwrapCall(resolution) as Outcome;
      if (kind === "success") return value as Output;
      const error = this.#errorDecoder.decodeOutcomeError(kind, value);
      throw error ?? new RunFailedError(name, kind, reason ?? "", value);
    });
  }

  /** Waits on a timer in the server, which holds no worker and outlasts restarts. */
  sleep(delayMs: number): Promise<void> {
    const request = { type: "sleep", delay_ms: convertToMilliseconds(delayMs, "delayMs") };
    return this.#request(request, () => undefined);
  }

  /** Returns the data of the oldest unconsumed signal of this type, whenever it was sent. */
  signal<Data = Record<string, unknown>>(
    eventType: string,
    schema?: StandardSchemaV1<unknown, Data>,
  ): Promise<Data> {
    return this.#request({ type: "signal", event_type: eventType }, ({ value }) =>
      schema ? validateValue(schema, value) : (value as Data),
    );
  }

  /**
   * Returns what `execute` returns, or rejects with `TimeoutError` after a durable timer. The
   * requests that `execute` has made then reject too, and its waits consume no signal.
   */
  withTimeout<Result>(timeoutMs: number, execute: () => Result): Promise<Awaited<Result>> {
    checkFunction("withTimeout()", execute);
    const request = dumpJson({
      type: "sleep",
      delay_ms: convertToMilliseconds(timeoutMs, "timeoutMs"),
    });
    const parent = this.#getTimeoutScope();
    const [timerScope, timeout] = [new TimeoutScope(parent), new TimeoutScope(parent)];
    const error = new TimeoutError(`the timeout of ${timeoutMs} ms has passed`);
    const expiry = this.#instance.makeRequest(request, timerScope).then(() => {
      timeout.expire(error);
      throw error;
    });
    const work = currentScope.run({ context: this, timeout }, () => Promise.try(execute));
    return markHandled(
      Promise.race([work, expiry]).finally(() => {
        timerScope.expire(error);
      }),
    );
  }

  /** Logs an event of your own type. */
  emit(eventType: string, data: object = {}): void {
    this.#getTimeoutScope();
    const request = dumpJson({ type: "emit", event_type: eventType, data });
    this.#instance.callNative((native, id) => native.request(id, request));
  }

  /**
   * Logs a value such as a random number, and returns the logged one in a replay. `makeValue` is
   * called in a replay too, so it must have no effect.
   */
  record<Value>(name: string, makeValue: () => Value): Value {
    this.#getTimeoutScope();
    const value = encodeValue(makeValue());
    const logged = this.#instance.callNative((native, id) => native.record(id, name, value));
    return decodeValue(JSON.parse(logged ?? value)) as Value;
  }

  /** False in a run that passed this point under older code, and true in any other. */
  changed(label: string): boolean {
    this.#getTimeoutScope();
    return this.#instance.callNative((native, id) => native.changed(id, label)) ?? true;
  }

  /** Throws in a step, whose requests a replay would not make. */
  #getTimeoutScope(): TimeoutScope | undefined {
    const scope = currentScope.getStore();
    if (scope?.task) {
      throw new Error("a step cannot use its function's context: return a value instead");
    }
    return scope?.context === this ? scope.timeout : undefined;
  }

  #request<T>(
    request: object,
    convert: (resolution: Resolution) => T | Promise<T>,
    step?: Step,
  ): Promise<T> {
    const isPlain = step && (request as StepOptions).arguments === undefined;
    const text = dumpJson(request, isPlain ? null : undefined);
    const resolution = this.#instance.makeRequest(text, this.#getTimeoutScope(), step);
    return markHandled(resolution.then(convert));
  }

  #unwrapCall({ value, error }: Resolution): unknown {
    if (error) throw this.#errorDecoder.decodeCallError(error);
    return value;
  }
}
