import type { Client } from "../client/index.ts";
import type { RunParkedError } from "../errors.ts";

/** Tells the callers that wait for a run when this process has parked it or a descendant. */
export class ParkedRuns {
  readonly #client: Client;
  readonly #errors = new Map<string, RunParkedError>();
  readonly #waiters = new Map<(error: RunParkedError) => void, string>();

  constructor(client: Client) {
    this.#client = client;
  }

  async addError(error: RunParkedError): Promise<void> {
    for (let runId = error.runId; runId;) {
      // The run may be in the store of another app of this process.
      const state = await this.#client
        .attach(runId)
        .getState()
        .catch(() => undefined);
      if (!state) return;
      this.#errors.set(runId, error);
      for (const [reject, awaitedId] of this.#waiters) {
        if (awaitedId === runId) reject(error);
      }
      runId = state.parentRunId;
    }
  }

  /** For a run that is being tried again. */
  clearErrors(parkedId: string): void {
    if (!this.#errors.has(parkedId)) return;
    for (const [runId, error] of this.#errors) {
      if (error.runId === parkedId) this.#errors.delete(runId);
    }
  }

  /** Returns what `wait` returns, unless the run is parked first. `signal` is then aborted. */
  async watchRun<T>(runId: string, wait: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const knownError = this.#errors.get(runId);
    if (knownError) throw knownError;
    const controller = new AbortController();
    const reject = (error: RunParkedError) => {
      controller.abort(error);
    };
    this.#waiters.set(reject, runId);
    try {
      return await wait(controller.signal);
    } finally {
      this.#waiters.delete(reject);
    }
  }
}
