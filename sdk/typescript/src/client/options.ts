// The options of a run's start.

import type * as v1 from "./gen/v1.ts";
import type { CallOptions } from "./rpc-caller.ts";

/** In milliseconds. */
export type Duration = number;

export type Priority = Exclude<v1.Priority, "unspecified">;

/** Limits for a run and all its descendants. Each replaces the agent's. */
export interface BudgetOptions {
  maxSteps?: number | undefined;
  maxTokens?: number | undefined;
  /** In dollars. */
  maxCost?: number | undefined;
  /** Counted from the start of the run. */
  deadlineMs?: Duration | undefined;
  /** With `pause`, an exhausted run waits for `updateBudget` instead of ending. */
  onExhausted?: "end" | "pause" | undefined;
}

export interface StartOptions extends BudgetOptions, CallOptions {
  /** Starting the same id again, with the same agent and input, continues that run. */
  runId?: string | undefined;
  /** The text of an agent file. With it, `agent` must be empty. */
  definition?: string | undefined;
  /** Replaces the agent's model. */
  model?: string | undefined;
  /** On whose behalf the run acts. */
  user?: string | undefined;
  /** The order in which waiting calls are served. Children inherit it. */
  priority?: Priority | undefined;
  /** Carried by the run's events, tasks and children. */
  meta?: Record<string, string | number | boolean> | undefined;
  /** Indexed pairs by which `listRuns` finds the run. Children inherit them. */
  labels?: Record<string, string> | undefined;
}

/** Validates the option `name`, and rounds it up to an integer. */
export function convertToMilliseconds(duration: Duration, name: string): number {
  if (!Number.isFinite(duration) || duration < 0) {
    throw new RangeError(`${name} must be a non-negative number of milliseconds, not ${duration}`);
  }
  return Math.ceil(duration);
}

/**
 * Converts options to the fields of a request. An option that does not exist stays among them, so
 * that the request is rejected instead of running without a misspelled limit.
 */
export function buildRequestFields<Options extends BudgetOptions & CallOptions>(
  options: Options,
): Omit<Options, keyof BudgetOptions | keyof CallOptions> & { budget: v1.BudgetInit } {
  const { maxSteps, maxTokens, maxCost, deadlineMs, onExhausted, ...fields } = options;
  const deadlineS =
    deadlineMs === undefined ? undefined : convertToMilliseconds(deadlineMs, "deadlineMs") / 1000;
  const budget = { maxSteps, maxTokens, maxCost, deadlineS, onExhausted };
  const request = { budget, ...fields, signal: undefined };
  return request as Omit<Options, keyof BudgetOptions | keyof CallOptions> & typeof request;
}

/** A string as `input` stands for `{task: input}`. */
export function buildStartRequest(
  agent: string,
  input: unknown,
  options: StartOptions = {},
): v1.StartRunRequest {
  const inputObject = typeof input === "string" ? { task: input } : (input ?? {});
  return { agent, input: inputObject, ...buildRequestFields(options) };
}
