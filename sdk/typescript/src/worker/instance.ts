/** One execution of a durable function from its start: the JavaScript half of the SDK's `Bridge`. */

import { isStoppedError, type NativeWorker } from "../native.ts";
import type { Resolution, ResolveCommand, StartCommand } from "./commands.ts";
import type { Step } from "./step.ts";
import type { TimeoutScope } from "./timeout-scope.ts";

export class Instance {
  readonly start: StartCommand;
  /** The latest `start` or `resolve` command. */
  latestCommand: StartCommand | ResolveCommand;
  /** By handle. Each is kept until its result is logged, since it may be retried. */
  readonly steps = new Map<number, Step>();
  isStopped = false;
  readonly #native: NativeWorker;
  readonly #scheduleIdleReport: (instance: Instance) => void;
  readonly #resolvers = new Map<number, (resolution: Resolution) => void>();
  #abortController: AbortController | undefined;

  constructor(
    native: NativeWorker,
    start: StartCommand,
    scheduleIdleReport: (instance: Instance) => void,
  ) {
    this.#native = native;
    this.start = this.latestCommand = start;
    this.#scheduleIdleReport = scheduleIdleReport;
    scheduleIdleReport(this);
  }

  get stopSignal(): AbortSignal {
    this.#abortController ??= new AbortController();
    if (this.isStopped) this.#abortController.abort();
    return this.#abortController.signal;
  }

  /** Returns `undefined` if the instance has been stopped. */
  callNative<T>(call: (native: NativeWorker, id: number) => T): T | undefined {
    if (this.isStopped) return undefined;
    this.#scheduleIdleReport(this);
    try {
      return call(this.#native, this.start.instance);
    } catch (error) {
      if (isStoppedError(error)) return undefined;
      throw new TypeError((error as Error).message, { cause: error });
    }
  }

  /** In a stopped instance the promise never settles, so that none of the function's code runs. */
  makeRequest(request: string, timeout?: TimeoutScope, step?: Step): Promise<Resolution> {
    return new Promise((resolve, reject) => {
      if (timeout?.error) throw timeout.error;
      const handle = this.callNative((native, id) => native.request(id, request));
      if (handle === undefined) return;
      if (step) this.steps.set(handle, step);
      if (!timeout) {
        this.#resolvers.set(handle, resolve);
        return;
      }
      const cancel = (error: Error) => {
        timeout.removeCanceller(cancel);
        this.#resolvers.delete(handle);
        this.callNative((native, id) => {
          native.cancelRequest(id, handle);
        });
        reject(error);
      };
      timeout.addCanceller(cancel);
      this.#resolvers.set(handle, (resolution) => {
        timeout.removeCanceller(cancel);
        resolve(resolution);
      });
    });
  }

  resolveRequest(command: ResolveCommand): void {
    this.latestCommand = command;
    this.steps.delete(command.handle);
    this.#resolvers.get(command.handle)?.(command);
    this.#resolvers.delete(command.handle);
    this.#scheduleIdleReport(this);
  }

  reportIdle(): void {
    this.#native.reportIdle(this.start.instance, this.latestCommand.number);
  }

  stop(): void {
    this.isStopped = true;
    this.#resolvers.clear();
    this.#abortController?.abort();
  }
}
