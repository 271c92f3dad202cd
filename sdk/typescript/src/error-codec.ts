/** The logged form of an error, from which any process restores its name, class and stack. */

import { inspect } from "node:util";

import { RunFailedError, RunlogError } from "./client/index.ts";
import * as errors from "./errors.ts";
import { dumpJson, isRecord } from "./json.ts";
import { ValidationError } from "./schema.ts";

export type ErrorClass = abstract new (...parameters: never[]) => Error;

export interface LoggedError {
  type: string;
  message: string;
  traceback?: string | null;
  details?: unknown;
}

interface ErrorDetails {
  /** The names of its class and the base classes, most derived first. */
  classes: string[];
  name: string;
  properties: Record<string, unknown>;
  cause?: ErrorDetails & { message: string };
}

/** The server's limit. */
const MAX_DETAILS_BYTES = 8 << 10;
const MAX_CAUSE_DEPTH = 3;
const MAX_CAUSE_MESSAGE_LENGTH = 256;

const BUILT_IN_CLASSES: readonly ErrorClass[] = [
  ...[Error, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError],
  ...[RunlogError, RunFailedError, ValidationError, errors.UnsupportedFeatureError],
  ...[errors.CallError, errors.ToolError, errors.ModelError, errors.TimeoutError],
  ...[errors.OutcomeUnknownError, errors.ToolTimeoutError, errors.ApprovalDeniedError],
  errors.QuestionExpiredError,
];

function listClassNames(error: Error): string[] {
  const names = [];
  for (let object = Reflect.getPrototypeOf(error); object;) {
    if (Object.hasOwn(object, "constructor")) names.push(object.constructor.name);
    object = Reflect.getPrototypeOf(object);
  }
  return names.slice(0, -1);
}

function describeError(error: Error, depth: number): ErrorDetails {
  const details: ErrorDetails = {
    classes: listClassNames(error),
    name: error.name,
    properties: {},
  };
  if (error.cause instanceof Error && depth < MAX_CAUSE_DEPTH) {
    const message = error.cause.message.slice(0, MAX_CAUSE_MESSAGE_LENGTH);
    details.cause = { ...describeError(error.cause, depth + 1), message };
  }
  for (const [name, value] of Object.entries(error)) {
    // An object, such as an HTTP client's request, may hold credentials.
    const isPrimitive = value === null || ["string", "number", "boolean"].includes(typeof value);
    if (!isPrimitive || ["name", "message", "stack"].includes(name)) continue;
    const candidate = {
      ...details,
      properties: { ...details.properties, [name]: value as unknown },
    };
    const maxBytes = MAX_DETAILS_BYTES >> depth;
    if (Buffer.byteLength(dumpJson(candidate)) <= maxBytes)
      details.properties = candidate.properties;
  }
  return details;
}

/** Returns the `error` of a result, as `docs/bindings.md` describes it. */
export function encodeError(thrown: unknown): Record<string, unknown> {
  // `Error.isError` also recognizes an error of another realm, and `instanceof` a legacy subclass.
  const error =
    Error.isError(thrown) || thrown instanceof Error
      ? thrown
      : new Error(typeof thrown === "string" ? thrown : inspect(thrown, { depth: 0 }));
  // JavaScript lets these have any type.
  const { name, message, stack, retryable, noEffect } = error as unknown as Record<string, unknown>;
  const ownType = name === "Error" ? error.constructor.name : String(name);
  return {
    type: error instanceof errors.CallError ? error.type : ownType || "Error",
    message: String(message),
    traceback: String(stack),
    details: describeError(error, 0),
    retryable: retryable === true,
    no_effect: noEffect === true,
  };
}

/** Restores logged errors. A class that it does not have is replaced by its nearest base class. */
export class ErrorDecoder {
  readonly #classes: Map<string, ErrorClass>;

  constructor(errorClasses: readonly ErrorClass[]) {
    const classes = [...BUILT_IN_CLASSES, ...errorClasses];
    this.#classes = new Map(classes.map((errorClass) => [errorClass.name, errorClass]));
  }

  /** An error from the server or from another language becomes a `ToolError`. */
  decodeCallError(logged: LoggedError): Error {
    const error = this.#restoreLogged(logged) ?? errors.buildToolError(logged.type, logged.message);
    if (logged.traceback) error.stack = logged.traceback;
    return error;
  }

  /** Returns the error that ended a TypeScript function, if an outcome's `value` has one. */
  decodeOutcomeError(kind: string, value: unknown): Error | undefined {
    if (kind !== "failed" || !isRecord(value) || !isRecord(value.error)) return undefined;
    return this.#restoreLogged(value.error as unknown as LoggedError);
  }

  #restoreLogged({ message, traceback, details }: LoggedError): Error | undefined {
    if (!isRecord(details) || !Array.isArray(details.classes)) return undefined;
    const error = this.#restoreError(message, details as unknown as ErrorDetails);
    if (traceback) error.stack = traceback;
    return error;
  }

  #restoreError(message: string, { classes, name, properties, cause }: ErrorDetails): Error {
    const errorClass = classes.map((name) => this.#classes.get(name)).find(Boolean) ?? Error;
    const options = cause && { cause: this.#restoreError(cause.message, cause) };
    // The parameters of the class's own constructor are unknown.
    const error = Reflect.construct(Error, [message, options], errorClass) as Error;
    const attributes = { configurable: true, writable: true };
    Object.defineProperty(error, "name", { ...attributes, value: name });
    for (const [key, value] of Object.entries(properties)) {
      Object.defineProperty(error, key, { ...attributes, enumerable: true, value });
    }
    return error;
  }
}
