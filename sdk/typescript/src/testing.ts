/** Tests an app against a real server, with a scripted model and virtual time. */

import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";

import type { App, TypedOutcome } from "./app.ts";
import {
  type Client,
  convertToMilliseconds,
  Outcome,
  type Run,
  type StartOptions,
  type v1,
} from "./client/index.ts";
import { Connection } from "./connection.ts";
import { ModelError } from "./errors.ts";
import { dumpJson } from "./json.ts";
import type { ModelCall, ModelRequest, ModelResponse, ToolCall } from "./model.ts";
import { checkOptionNames } from "./options.ts";
import type { Agent } from "./registry.ts";
import { Runtime } from "./runtime.ts";

export type ScriptedReply = string | ToolCall | ToolCall[] | ModelResponse | ModelError;
export type Script =
  readonly ScriptedReply[] | ((request: ModelRequest) => ScriptedReply | Promise<ScriptedReply>);

export interface KitOptions {
  /** Answers for the built-in providers, for `test`, and for those in `config`. */
  replies?: Script;
  /** The content of a `runlog.yaml`. Its webhooks are ignored, so that no receiver is contacted. */
  config?: { providers?: Record<string, object>; [section: string]: unknown };
  /** With `false`, a durable function is not replayed before each of its events. */
  replay?: boolean;
  /** How long to wait for a run or an event, in real time. The default is a minute. */
  timeoutMs?: number;
}

/** By provider. */
const PRICE_CATALOGS = {
  openai: "openai",
  anthropic: "anthropic",
  gemini: "google",
  openrouter: "openrouter",
};
const POLL_INTERVAL_MS = 10;
/** The kit never kills its worker, so a lease could expire only because the machine is loaded. */
const LEASE_TTL_MS = 30_000;
const CHARACTERS_PER_TOKEN = 4;

function convertReply(reply: ScriptedReply): ModelResponse {
  if (reply instanceof ModelError) throw reply;
  if (typeof reply === "string") return { message: { role: "assistant", content: reply } };
  return "message" in reply
    ? reply
    : { message: { role: "assistant", tool_calls: [reply].flat() } };
}

function estimateTokens(content: unknown): number {
  return Math.floor(dumpJson(content).length / CHARACTERS_PER_TOKEN);
}

/** Answers each call with the next reply of a list, or with what a function returns. */
export class ScriptedModel {
  /** Each request that it has received, with its whole transcript. */
  readonly requests: ModelRequest[] = [];
  readonly #script: Script;

  constructor(script: Script) {
    if (typeof script === "string") throw new TypeError("replies must be an array, not a string");
    this.#script = script;
  }

  readonly answerCall = async (call: ModelCall): Promise<ModelResponse> => {
    const [script, count] = [this.#script, this.requests.push(call.request)];
    const reply = typeof script === "function" ? await script(call.request) : script[count - 1];
    const response = convertReply(
      reply ?? new ModelError(`the script has no reply for request ${count}`),
    );
    call.pushText(response.message.content ?? "");
    const usage = {
      prompt_tokens: estimateTokens(call.request.messages),
      completion_tokens: estimateTokens(response.message),
    };
    return { usage, ...response };
  };
}

/** Points `app` at a temporary store until the kit is closed. No real model is reached. */
export class Kit implements AsyncDisposable {
  readonly model: ScriptedModel;
  readonly #app: App;
  readonly #originalRuntime: Runtime;
  readonly #runtime: Runtime;
  readonly #directory: string;
  readonly #timeoutMs: number;

  constructor(app: App, options: KitOptions = {}) {
    checkOptionNames("Kit", options, ["replies", "config", "replay", "timeoutMs"]);
    this.model = new ScriptedModel(options.replies ?? []);
    this.#timeoutMs = convertToMilliseconds(options.timeoutMs ?? 60_000, "timeoutMs");
    const providers: Record<string, object> = { test: {}, ...options.config?.providers };
    for (const [name, catalog] of Object.entries(PRICE_CATALOGS)) {
      providers[name] = { price_catalog: catalog, ...providers[name] };
    }
    for (const name in providers) providers[name] = { ...providers[name], api: "worker" };
    this.#directory = mkdtempSync(join(tmpdir(), "runlog-kit-"));
    const config = join(this.#directory, "runlog.yaml");
    writeFileSync(config, dumpJson({ ...options.config, providers, webhooks: {} }));
    const settings = {
      ...app.runtime.settings,
      forceReplay: options.replay ?? true,
      graceMs: 0,
      leaseTtlMs: LEASE_TTL_MS,
      defaultProviders: new Map(
        Object.keys(providers).map((name) => [name, this.model.answerCall]),
      ),
    };
    const connection = new Connection({ data: join(this.#directory, "data"), config });
    this.#app = app;
    this.#originalRuntime = app.runtime;
    this.#runtime = app.runtime = new Runtime(connection, app.registry, settings, false);
  }

  get client(): Client {
    return this.#runtime.connection.client;
  }

  start<Input>(
    agent: Agent<Input> | string,
    input?: NoInfer<Input> | string,
    options?: StartOptions,
  ): Promise<Run> {
    return this.#app.start(agent, input, options);
  }

  /** Starts a run and waits for it, as `wait` does. */
  async run<Input, Output>(
    agent: Agent<Input, Output> | string,
    input?: NoInfer<Input> | string,
    options?: StartOptions,
  ): Promise<TypedOutcome<Output>> {
    return this.wait(await this.start(agent, input, options));
  }

  /** Waits for the outcome. Whenever nothing is running, time skips to the next timer. */
  wait<Output = unknown>(run: Run): Promise<TypedOutcome<Output>> {
    return this.#pollRun(run, "has not ended", async () => {
      // The run may end during the poll, and then another run's timer must not fire.
      const server = this.#runtime.connection.embeddedServer;
      const isIdle = (await server?.skipTime(0)) === undefined;
      const { run: state } = await this.client.waitRun({ runId: run.id, waitMs: POLL_INTERVAL_MS });
      if (state?.outcome) return this.#app.attachError<Output>(new Outcome(state));
      if (isIdle) await server?.skipTime();
      return undefined;
    });
  }

  /** Returns the run's `count`th event of this type once it is logged. No time is skipped. */
  waitForEvent(run: Run, eventType: string, count = 1): Promise<v1.Event> {
    return this.#pollRun(run, `has no ${eventType} number ${count}`, async () => {
      const events = await Array.fromAsync(run.history(0, { types: [eventType] }));
      return events[count - 1] ?? setTimeout(POLL_INTERVAL_MS, undefined);
    });
  }

  /** Moves the server's clock forward, and lets each timer on the way fire and be handled. */
  async advanceTime(durationMs: number): Promise<void> {
    let remainingMs = convertToMilliseconds(durationMs, "durationMs");
    const deadline = performance.now() + this.#timeoutMs;
    await this.#runtime.startWorker();
    while (performance.now() < deadline) {
      const skippedMs = await this.#runtime.connection.embeddedServer?.skipTime(remainingMs);
      if (skippedMs === undefined) return;
      remainingMs -= skippedMs;
      await setTimeout(POLL_INTERVAL_MS);
    }
    throw new Error(`calls are still running after ${this.#timeoutMs} ms`);
  }

  /** Stops the calls in flight, deletes the store and restores the app. */
  async close(): Promise<void> {
    await this.#runtime.close();
    this.#app.runtime = this.#originalRuntime;
    rmSync(this.#directory, { recursive: true, force: true });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #pollRun<T>(run: Run, problem: string, poll: () => Promise<T | undefined>): Promise<T> {
    const { parkedRuns } = await this.#runtime.startWorker();
    for (const deadline = performance.now() + this.#timeoutMs; performance.now() < deadline;) {
      const result = await parkedRuns.watchRun(run.id, poll);
      if (result !== undefined) return result;
    }
    const lastType = (await Array.fromAsync(run.history())).at(-1)?.type ?? "missing";
    throw new Error(
      `run "${run.id}" ${problem} after ${this.#timeoutMs} ms: its last event is ${lastType}`,
    );
  }
}
