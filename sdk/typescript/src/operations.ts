import { setInterval, clearInterval } from "node:timers";

import { buildRpcError } from "./client/errors.ts";
import { loadNativeModule, type NativeOperation } from "./native.ts";

interface OperationResult {
  value?: unknown;
  error?: { code: string; reason: string | null; message: string };
}

interface PendingOperation {
  settle(result: OperationResult): void;
  cancel(reason: unknown): void;
}

const MAX_TIMER_DELAY_MS = 2 ** 31 - 1;

/** Keeps the process alive until it is disposed, which a native callback does not. */
export function keepProcessAlive(): Disposable {
  const timer = setInterval(() => undefined, MAX_TIMER_DELAY_MS);
  return {
    [Symbol.dispose]: () => {
      clearInterval(timer);
    },
  };
}

/** Turns native operations into promises. */
export class Operations {
  readonly #pending = new Map<number, PendingOperation>();
  #channel: object | undefined;
  #lastToken = 0;

  /** An operation keeps the process alive, unless it has `isBackground`. */
  async run(
    operation: NativeOperation,
    { signal, isBackground }: { signal?: AbortSignal; isBackground?: boolean } = {},
  ): Promise<unknown> {
    signal?.throwIfAborted();
    this.#channel ??= new (loadNativeModule().Channel)((message) => {
      const [token, result] = JSON.parse(message) as [number, OperationResult];
      this.#pending.get(token)?.settle(result);
    });
    const token = ++this.#lastToken;
    const { promise, resolve, reject } = Promise.withResolvers<OperationResult>();
    const cancel = (reason: unknown) => {
      operation.cancel();
      reject(reason);
    };
    const abort = () => {
      cancel(signal?.reason);
    };
    this.#pending.set(token, { settle: resolve, cancel });
    signal?.addEventListener("abort", abort);
    const keepAlive = isBackground ? undefined : keepProcessAlive();
    try {
      operation.spawn(this.#channel, token);
      const { value, error } = await promise;
      if (!error) return value;
      const code = error.code.replace(/(?<=.)[A-Z]/g, "_$&").toUpperCase();
      throw buildRpcError(error.message, code, error.reason ?? undefined);
    } finally {
      this.#pending.delete(token);
      signal?.removeEventListener("abort", abort);
      keepAlive?.[Symbol.dispose]();
    }
  }

  cancelAll(reason: Error): void {
    for (const operation of this.#pending.values()) operation.cancel(reason);
  }
}
