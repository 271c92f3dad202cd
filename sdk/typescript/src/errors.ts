/** The errors of tools and durable functions. Those of RPCs are in `runlog/client`. */

import { RunlogError } from "./client/index.ts";

/** An agent framework asked for a feature that runlog cannot provide. The message names it. */
export class UnsupportedFeatureError extends RunlogError {
  override name = "UnsupportedFeatureError";
}

/** A run cannot continue under the present code. It stays open, and resumes after a fix. */
export class RunParkedError extends RunlogError {
  override name = "RunParkedError";
  readonly runId: string;
  readonly reason: string;

  constructor(runId: string, reason: string) {
    super(`run ${JSON.stringify(runId)} is parked: ${reason}`);
    this.runId = runId;
    this.reason = reason;
  }
}

/** Throw it in a durable function to park the run instead of failing it. */
export class Park extends RunlogError {
  override name = "Park";
}

/** The time of `Context.withTimeout` has passed. */
export class TimeoutError extends RunlogError {
  override name = "TimeoutError";
}

export interface CallErrorOptions extends ErrorOptions {
  /** The error's name in the log. The default is that of its class. */
  type?: string;
  /** For a provider, or a step with `atLeastOnce`: another attempt could succeed. */
  retryable?: boolean;
}

/** A step, tool call or model call failed. */
export class CallError extends RunlogError {
  override name = "CallError";
  type: string;
  retryable: boolean;

  constructor(message: string, options: CallErrorOptions = {}) {
    super(message, options);
    this.type = options.type ?? new.target.name;
    this.retryable = options.retryable ?? false;
  }
}

/** Throw it with `noEffect` if the call changed nothing, so that a repeat needs no approval. */
export class ToolError extends CallError {
  override name = "ToolError";
  noEffect: boolean;

  constructor(message: string, options: CallErrorOptions & { noEffect?: boolean } = {}) {
    super(message, options);
    this.noEffect = options.noEffect ?? false;
  }
}

/** An at-most-once call started and its worker was lost, so it may have taken effect. */
export class OutcomeUnknownError extends ToolError {
  override name = "OutcomeUnknownError";
}

/** A call exceeded its `timeoutMs`. It may have taken effect. */
export class ToolTimeoutError extends ToolError {
  override name = "ToolTimeoutError";
}

/** A person denied the call, which did not run. */
export class ApprovalDeniedError extends ToolError {
  override name = "ApprovalDeniedError";
}

/** Nobody answered `askUser` before its expiry. */
export class QuestionExpiredError extends ToolError {
  override name = "QuestionExpiredError";
}

/** A model call failed, after the server's retries. */
export class ModelError extends CallError {
  override name = "ModelError";
}

const TOOL_ERROR_CLASSES = new Map([
  ["OutcomeUnknown", OutcomeUnknownError],
  ["Timeout", ToolTimeoutError],
  ["ApprovalDenied", ApprovalDeniedError],
  ["QuestionExpired", QuestionExpiredError],
]);

export function buildToolError(type: string, message: string): ToolError {
  return new (TOOL_ERROR_CLASSES.get(type) ?? ToolError)(message, { type });
}

export function buildInvalidArgumentsError(message: string): ToolError {
  return new ToolError(message, { type: "InvalidArguments", noEffect: true });
}
