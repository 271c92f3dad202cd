/** Drains the open apps on ctrl-c, on SIGTERM, and when the program has nothing left to do. */

import type { Runtime } from "./runtime.ts";

const SIGNALS = ["SIGINT", "SIGTERM"] as const;
const openRuntimes = new Set<Runtime>();
let isDraining = false;

function listSignalRuntimes(): Runtime[] {
  return [...openRuntimes].filter((runtime) => runtime.handlesSignals);
}

function closeAll(): void {
  for (const runtime of openRuntimes) void runtime.close();
}

/** Ends the process as the signal would have, unless the program has a listener of its own. */
function raiseSignal(signal: NodeJS.Signals): void {
  process.off(signal, handleSignal);
  if (process.listenerCount(signal) === 0) process.kill(process.pid, signal);
}

async function drainAll(signal: NodeJS.Signals): Promise<void> {
  const runtimes = listSignalRuntimes();
  const callCount = runtimes.reduce((sum, runtime) => sum + runtime.callCount, 0);
  if (callCount > 0)
    console.warn(`runlog: waiting for ${callCount} calls in flight; ctrl-c stops them`);
  isDraining = true;
  await Promise.all(runtimes.map((runtime) => runtime.stop()));
  isDraining = false;
  if (!runtimes.some((runtime) => runtime.isAwaitedByServe)) raiseSignal(signal);
  await Promise.all(runtimes.map((runtime) => runtime.close()));
}

function handleSignal(signal: NodeJS.Signals): void {
  if (isDraining) raiseSignal(signal);
  else void drainAll(signal);
}

export function registerForShutdown(runtime: Runtime): void {
  if (openRuntimes.has(runtime)) return;
  if (openRuntimes.size === 0) process.on("beforeExit", closeAll);
  if (runtime.handlesSignals && listSignalRuntimes().length === 0) {
    for (const signal of SIGNALS) process.on(signal, handleSignal);
  }
  openRuntimes.add(runtime);
}

export function unregisterForShutdown(runtime: Runtime): void {
  openRuntimes.delete(runtime);
  if (openRuntimes.size === 0) process.off("beforeExit", closeAll);
  if (listSignalRuntimes().length === 0) {
    for (const signal of SIGNALS) process.off(signal, handleSignal);
  }
}
