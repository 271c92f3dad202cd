import type { Json } from "./json.ts";

/** The base class of this package's errors. */
export class RunlogError extends Error {
  override name = "RunlogError";
}

export interface RpcErrorOptions extends ErrorOptions {
  metadata?: Record<string, string> | undefined;
  retryAfterMs?: number | undefined;
}

/** A call to the server failed. Branch on the class and on `reason`, never on the message. */
export class RpcError extends RunlogError {
  override name = "RpcError";
  /** The gRPC code, such as `NOT_FOUND`. */
  readonly code: string;
  /** The server's reason, such as `RUN_EXISTS`. */
  readonly reason: string | undefined;
  /** For the reason `TENANT_LIMIT`, it has the limit's name under `limit`. */
  readonly metadata: Record<string, string>;
  /** How long the server asks the client to wait before a retry. */
  readonly retryAfterMs: number | undefined;

  constructor(message: string, code = "UNKNOWN", reason?: string, options: RpcErrorOptions = {}) {
    super(message, options);
    this.code = code;
    this.reason = reason;
    this.metadata = options.metadata ?? {};
    this.retryAfterMs = options.retryAfterMs;
  }
}

export class InvalidArgumentError extends RpcError {
  override name = "InvalidArgumentError";
}

export class NotFoundError extends RpcError {
  override name = "NotFoundError";
}

export class AlreadyExistsError extends RpcError {
  override name = "AlreadyExistsError";
}

export class FailedPreconditionError extends RpcError {
  override name = "FailedPreconditionError";
}

export class PermissionDeniedError extends RpcError {
  override name = "PermissionDeniedError";
}

export class UnauthenticatedError extends RpcError {
  override name = "UnauthenticatedError";
}

/** A limit still applied after `retryTimeoutMs`. The request has not taken effect. */
export class ResourceExhaustedError extends RpcError {
  override name = "ResourceExhaustedError";
}

/** No server answered within `retryTimeoutMs`. The request may have taken effect. */
export class UnavailableError extends RpcError {
  override name = "UnavailableError";
}

const ERROR_CLASSES: Record<string, typeof RpcError> = {
  INVALID_ARGUMENT: InvalidArgumentError,
  NOT_FOUND: NotFoundError,
  ALREADY_EXISTS: AlreadyExistsError,
  FAILED_PRECONDITION: FailedPreconditionError,
  PERMISSION_DENIED: PermissionDeniedError,
  UNAUTHENTICATED: UnauthenticatedError,
  RESOURCE_EXHAUSTED: ResourceExhaustedError,
  UNAVAILABLE: UnavailableError,
};

/** Builds the subclass of `RpcError` for `code`. */
export function buildRpcError(
  message: string,
  code: string,
  reason?: string,
  options?: RpcErrorOptions,
): RpcError {
  return new (ERROR_CLASSES[code] ?? RpcError)(message, code, reason, options);
}

/** Builds the error that the server would return for an invalid request. */
export function buildInvalidArgumentError(message: string): RpcError {
  return buildRpcError(message, "INVALID_ARGUMENT", "INVALID");
}

/** A run ended with an outcome other than `success`. */
export class RunFailedError extends RunlogError {
  override name = "RunFailedError";
  readonly runId: string;
  readonly kind: string;
  readonly reason: string;
  readonly value: Json;

  constructor(runId: string, kind: string, reason: string, value: Json = null) {
    super(`run ${JSON.stringify(runId)} ended as ${kind}${reason && `: ${reason}`}`);
    this.runId = runId;
    this.kind = kind;
    this.reason = reason;
    this.value = value;
  }
}
