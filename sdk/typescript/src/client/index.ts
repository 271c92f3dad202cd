// `runlog/client`: the client RPCs, on `fetch` alone.

export { Client, type ClientOptions, type SessionOptions } from "./client.ts";
export {
  AlreadyExistsError,
  FailedPreconditionError,
  InvalidArgumentError,
  NotFoundError,
  PermissionDeniedError,
  ResourceExhaustedError,
  RpcError,
  RunFailedError,
  RunlogError,
  UnauthenticatedError,
  UnavailableError,
} from "./errors.ts";
export type * as v1 from "./gen/v1.ts";
export type { Json, JsonObject } from "./json.ts";
export {
  type BudgetOptions,
  convertToMilliseconds,
  type Duration,
  type Priority,
  type StartOptions,
} from "./options.ts";
export { Outcome, type OutcomeKind } from "./outcome.ts";
export type { CallOptions } from "./rpc-caller.ts";
export { Run } from "./run.ts";
export { type Attachment, type SendOptions, SentMessage, Session } from "./session.ts";
export type { Token } from "./tokens.ts";
export type { Identity, Transport, TransportOptions } from "./transport.ts";
