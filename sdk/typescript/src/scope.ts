/** What the running code is a part of. It follows `await` and callbacks. */

import { AsyncLocalStorage } from "node:async_hooks";

import type { Context } from "./context.ts";
import type { Task } from "./worker/task.ts";
import type { TimeoutScope } from "./worker/timeout-scope.ts";

export interface Scope {
  /** Set in a durable function, but not in its steps. */
  readonly context?: Context;
  readonly timeout?: TimeoutScope;
  readonly task?: Task;
}

export const currentScope = new AsyncLocalStorage<Scope>();

/** The context of the durable function that is running. `undefined` outside one, and in a step. */
export function getContext(): Context | undefined {
  return currentScope.getStore()?.context;
}

/** The attempt of the tool, step or provider that is running. */
export function getTask(): Task {
  const task = currentScope.getStore()?.task;
  if (!task) throw new Error("getTask() was called outside a tool, a step or a provider");
  return task;
}
