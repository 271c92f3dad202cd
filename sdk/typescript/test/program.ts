// Runs the programs of the tests as real processes, in a temporary directory.

import { type ChildProcess, spawn } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";

const TIMEOUT_MS = 60_000;

export async function waitUntil(condition: () => unknown): Promise<void> {
  const deadline = performance.now() + TIMEOUT_MS;
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`still false: ${String(condition)}`);
    await setTimeout(20);
  }
}

export interface Program {
  child: ChildProcess;
  /** `status` is the exit code, or the name of the signal. */
  result: Promise<{ status: number | string | null; stdout: string; stderr: string }>;
}

export class Workspace implements AsyncDisposable {
  readonly directory = mkdtempSync(join(tmpdir(), "runlog-test-"));
  readonly #programs: Program[] = [];

  constructor() {
    this.writeFile("effects");
  }

  writeFile(name: string, content = ""): void {
    writeFileSync(join(this.directory, name), content);
  }

  removeFile(name: string): void {
    rmSync(join(this.directory, name));
  }

  readEffects(): string[] {
    return readFileSync(join(this.directory, "effects"), "utf8").split("\n").slice(0, -1);
  }

  startProgram(name: string, ...parameters: string[]): Program {
    const path = join(import.meta.dirname, "programs", name);
    const options = { cwd: this.directory, env: { PATH: process.env.PATH } };
    const child = spawn(process.execPath, [path, ...parameters], options);
    const exit = new Promise((resolve) => child.on("exit", resolve));
    const result = Promise.all([text(child.stdout), text(child.stderr), exit]).then(
      ([stdout, stderr]) => ({ status: child.exitCode ?? child.signalCode, stdout, stderr }),
    );
    this.#programs.push({ child, result });
    return { child, result };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const { child } of this.#programs) child.kill("SIGKILL");
    await Promise.all(this.#programs.map(({ result }) => result));
    rmSync(this.directory, { recursive: true, force: true });
  }
}
