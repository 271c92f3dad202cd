import { AsyncResource } from "node:async_hooks";
import { isDeepStrictEqual } from "node:util";

import { buildInvalidArgumentsError } from "../errors.ts";
import { dumpJson } from "../json.ts";
import type { RunStepCommand } from "./commands.ts";
import type { Task } from "./task.ts";

type Arguments = Record<string, unknown>;

/** The closure of a step, with the asynchronous context of its caller. */
export class Step extends AsyncResource {
  readonly #execute: (input: Arguments, task: Task) => unknown;
  readonly #arguments: Arguments;

  constructor(execute: (input: Arguments, task: Task) => unknown, input: Arguments) {
    super("runlog.step", { requireManualDestroy: true });
    this.#execute = execute;
    this.#arguments = input;
  }

  /** Makes one attempt. */
  run(command: RunStepCommand, task: Task): unknown {
    const execute = this.#execute;
    return execute(
      command.changed ? this.#correctArguments(command.arguments) : this.#arguments,
      task,
    );
  }

  /** An argument that the approver has left as it was keeps its type, such as `Date`. */
  #correctArguments(approved: Arguments): Arguments {
    const requested = JSON.parse(dumpJson(this.#arguments)) as Arguments;
    if (isDeepStrictEqual(approved, requested)) return this.#arguments;
    if (this.#execute.length === 0) {
      const message = "the step cannot use corrected arguments: its function has no parameter";
      throw buildInvalidArgumentsError(message);
    }
    return Object.fromEntries(
      Object.entries(approved).map(([name, value]) => [
        name,
        isDeepStrictEqual(value, requested[name]) ? this.#arguments[name] : value,
      ]),
    );
  }
}
