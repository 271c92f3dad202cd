/** An app's connection and workers, from its first run until it is closed. */

import { RunlogError } from "./client/index.ts";
import type { Connection } from "./connection.ts";
import type { Registry } from "./registry.ts";
import { registerForShutdown, unregisterForShutdown } from "./shutdown.ts";
import { Worker, type WorkerSettings } from "./worker/worker.ts";

export class Runtime {
  readonly connection: Connection;
  readonly settings: WorkerSettings;
  readonly handlesSignals: boolean;
  readonly #registry: Registry;
  #worker: Worker | undefined;
  /** Of the workers that newer declarations have replaced. */
  readonly #drains = new Set<Promise<unknown>>();
  #stopping: Promise<void> | undefined;
  #served: PromiseWithResolvers<undefined> | undefined;

  constructor(
    connection: Connection,
    registry: Registry,
    settings: WorkerSettings,
    handlesSignals: boolean,
  ) {
    this.connection = connection;
    this.#registry = registry;
    this.settings = settings;
    this.handlesSignals = handlesSignals;
  }

  get isAwaitedByServe(): boolean {
    return this.#served !== undefined;
  }

  get callCount(): number {
    return this.#worker?.callCount ?? 0;
  }

  /** Returns a worker that serves the present declarations. */
  async startWorker(): Promise<Worker> {
    if (this.#stopping) throw new RunlogError("the app is closing");
    let worker = this.#worker;
    if (worker?.registryVersion !== this.#registry.version) {
      const previous = worker;
      const current = new Worker(
        this.connection,
        this.#registry,
        this.settings,
        previous?.parkedRuns,
      );
      worker = this.#worker = current;
      registerForShutdown(this);
      if (previous) this.#drainInBackground(previous);
      current.waitUntilStopped().catch((error: unknown) => {
        if (this.#worker !== current) return;
        this.#worker = undefined;
        this.#served?.reject(error);
        current.started.then(
          () => {
            console.error("runlog: the worker has stopped:", error);
          },
          () => undefined,
        );
      });
    }
    await worker.started;
    return worker;
  }

  /** Resolves after `close`, and rejects if a server refuses the worker. */
  async waitUntilClosed(): Promise<void> {
    this.#served ??= Promise.withResolvers();
    try {
      await Promise.all([this.#served.promise, this.startWorker()]);
    } finally {
      this.#served = undefined;
    }
  }

  /** Drains and disconnects. The calls that wait for a run stay pending. */
  stop(): Promise<void> {
    return (this.#stopping ??= this.#drainAndDisconnect());
  }

  async close(): Promise<void> {
    await this.stop();
    this.#stopping = undefined;
    unregisterForShutdown(this);
    this.connection.operations.cancelAll(new RunlogError("the app has been closed"));
    this.#served?.resolve(undefined);
  }

  #drainInBackground(worker: Worker): void {
    const drain = Promise.allSettled([worker.started])
      .then(() => worker.drain())
      .finally(() => this.#drains.delete(drain));
    this.#drains.add(drain);
  }

  async #drainAndDisconnect(): Promise<void> {
    const worker = this.#worker;
    this.#worker = undefined;
    await Promise.all([worker?.drain(), ...this.#drains]);
    await this.connection.disconnect();
  }
}
