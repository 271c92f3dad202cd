/** What the native worker sends. `docs/bindings.md` describes these. */

import type { LoggedError } from "../error-codec.ts";

interface InstanceUpdate {
  instance: number;
  number: number;
  time_ms: number;
  replaying: boolean;
}

export interface RunFields {
  run_id: string;
  tenant: string;
  meta: Record<string, unknown>;
}

export interface AttemptFields {
  task: number;
  user: string;
  attempt: number;
  idempotency_key: string;
  traceparent?: string;
  tracestate?: string;
}

export interface Resolution {
  value?: unknown;
  error?: LoggedError;
}

export interface StartCommand extends InstanceUpdate, RunFields {
  type: "start";
  agent: string;
  input: unknown;
}

export interface ResolveCommand extends InstanceUpdate, Resolution {
  type: "resolve";
  handle: number;
}

export interface RunStepCommand extends AttemptFields {
  type: "run_step";
  instance: number;
  handle: number;
  arguments: Record<string, unknown>;
  changed: boolean;
}

export interface RunTaskCommand extends AttemptFields, RunFields {
  type: "run_task";
  handler: number;
  input: unknown;
}

export interface LogCommand {
  type: "log";
  fields: Record<string, string>;
  /** Another worker of this process prints it. */
  is_copy: boolean;
}

export type Command =
  | StartCommand
  | ResolveCommand
  | RunStepCommand
  | RunTaskCommand
  | LogCommand
  | { type: "stop"; instance: number }
  | { type: "cancel_step" | "cancel_task"; task: number };
