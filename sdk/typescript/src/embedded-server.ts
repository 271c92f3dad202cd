import { type ChildProcessByStdio, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import type { Readable, Writable } from "node:stream";

import { RunlogError } from "./client/index.ts";
import { findPlatformFile } from "./platform.ts";

/** `runlog embed`, which exits when its standard input closes, and so with this process. */
export class EmbeddedServer {
  readonly #process: ChildProcessByStdio<Writable, Readable, null>;
  readonly #lines: NodeJS.AsyncIterator<string>;

  constructor(storeArguments: readonly string[], workingDirectory: string) {
    this.#process = spawn(findPlatformFile("runlog"), ["embed", ...storeArguments], {
      cwd: workingDirectory,
      env: { ...process.env, RUNLOG_SERVER: undefined },
      stdio: ["pipe", "pipe", "inherit"],
      // Ctrl-c must not stop the server before this process has drained.
      detached: true,
    });
    this.#lines = createInterface({ input: this.#process.stdout })[Symbol.asyncIterator]();
  }

  /** Afterwards the server no longer keeps this process alive. */
  async readUrl(): Promise<string> {
    await once(this.#process, "spawn");
    const url = await this.#readLine();
    if (!url.startsWith("unix://")) {
      const message = [url, ...(await Array.fromAsync(this.#lines))].join("\n");
      throw new RunlogError(message || "runlog embed exited before it was ready");
    }
    this.#process.unref();
    process.unref(this.#process.stdout);
    return url;
  }

  /** Returns how far the clock has moved towards the next timer, or `undefined` if all is idle. */
  async skipTime(maxMs?: number): Promise<number | undefined> {
    process.ref(this.#process.stdout);
    this.#process.stdin.write(maxMs === undefined ? "skip-time\n" : `skip-time ${maxMs}\n`);
    const [state, skippedMs] = (await this.#readLine()).split(" ");
    process.unref(this.#process.stdout);
    return state === "busy" ? Number(skippedMs) : undefined;
  }

  /** Waits for the server's calls in flight. */
  async stop(): Promise<void> {
    this.#process.ref();
    if (this.#process.kill()) await once(this.#process, "exit");
  }

  async #readLine(): Promise<string> {
    return (await this.#lines.next()).value ?? "";
  }
}
