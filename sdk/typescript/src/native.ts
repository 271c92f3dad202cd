/** The native module, whose source is in `../native`. Values cross the boundary as JSON text. */

import { findPlatformFile } from "./platform.ts";

export interface NativeOperation {
  spawn(channel: object, token: number): void;
  cancel(): void;
}

export interface NativeStream {
  receive(): NativeOperation;
  close(): void;
}

export interface NativeClient {
  withIdentity(
    token?: string,
    tenant?: string,
    user?: string,
    traceparent?: string,
    tracestate?: string,
  ): NativeClient;
  call(method: string, request: string): NativeOperation;
  openStream(method: string, requests: string[]): NativeStream;
}

export interface NativeWorker {
  start(client: NativeClient, declarations: string): NativeOperation;
  drain(graceMs: number): NativeOperation;
  waitUntilStopped(): NativeOperation;
  takeCommands(): string;
  finishTask(task: number, result: string): void;
  pushDelta(task: number, text: string, isReasoning: boolean): void;
  request(instance: number, request: string): number;
  cancelRequest(instance: number, handle: number): void;
  record(instance: number, name: string, value: string): string;
  changed(instance: number, label: string): boolean;
  reportIdle(instance: number, commandNumber: number): void;
  flush(): void;
  finish(instance: number, result: string): void;
  finishStep(task: number, result: string): void;
}

interface NativeModule {
  Channel: new (deliver: (message: string) => void) => object;
  Client: new (urls: string[], caPem: string | undefined, retryTimeoutMs: number) => NativeClient;
  Worker: new (notify: () => void) => NativeWorker;
}

let nativeModule: NativeModule | undefined;

/** Loads it at its first use, so that a program can declare an app on any platform. */
export function loadNativeModule(): NativeModule {
  if (!nativeModule) {
    const module = { exports: {} };
    process.dlopen(module, findPlatformFile("runlog.node"));
    nativeModule = module.exports as NativeModule;
  }
  return nativeModule;
}

/** Whether a native call failed because its instance of a durable function has been stopped. */
export function isStoppedError(error: unknown): boolean {
  return (error as { code?: unknown } | undefined)?.code === "Closing";
}
