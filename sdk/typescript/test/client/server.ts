// A real server in a temporary directory, with a scripted model and API keys.

import { type ChildProcess, spawn } from "node:child_process";
import { hash } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

const BUILD_DIRECTORY =
  process.env.RUNLOG_BUILD_DIRECTORY ?? join(import.meta.dirname, "../../../../target/debug");
const ALL_SCOPES = ["run", "read", "approve", "define", "admin", "delegate"];

/** Each key's secret is its name. */
const CONFIG = {
  auth: {
    keys: {
      root: { sha256: hash("sha256", "root"), tenant: "*", scopes: ALL_SCOPES },
      reader: { sha256: hash("sha256", "reader"), tenant: "default", scopes: ["read"] },
    },
  },
  providers: { demo: { api: "scripted", script: "replies.yaml" } },
  tools: { refund: { command: ["cat"], requires_approval: true } },
};
const REPLIES = [
  { after: "user", contains: "refund", tool_calls: [{ name: "refund", arguments: { cents: 9 } }] },
  {
    after: "user",
    contains: "ask",
    tool_calls: [{ name: "ask_user", arguments: { question: "Which?" } }],
  },
  {
    contains: "flaky",
    until_attempt: 1,
    text: "A failed attempt",
    word_delay_ms: 200,
    error: { type: "TransientError", message: "disconnected" },
  },
  { contains: "flaky", text: "Déjà vu 🙂 once more", word_delay_ms: 100 },
  { text: "Heard: {{last}}" },
];

export class TestServer {
  url = "http://127.0.0.1:0";
  #directory = "";
  #process: ChildProcess | undefined;

  /** Starts the server, or starts it again at the same address. */
  async start(): Promise<void> {
    const cwd = (this.#directory ||= await mkdtemp(join(tmpdir(), "runlog-client-")));
    await writeFile(join(cwd, "runlog.yaml"), JSON.stringify(CONFIG));
    await writeFile(join(cwd, "replies.yaml"), JSON.stringify({ replies: REPLIES }));
    const { PATH, LD_LIBRARY_PATH } = process.env;
    const options = { cwd, env: { PATH, LD_LIBRARY_PATH, TMPDIR: cwd } };
    const args = ["serve", "--listen", new URL(this.url).host];
    const child = (this.#process = spawn(join(BUILD_DIRECTORY, "runlog"), args, options));
    const lines = [];
    for await (const line of createInterface(child.stderr)) {
      const url = /listening on (http:[\w/.:]+)/.exec(line)?.[1];
      if (url) {
        this.url = url;
        child.stderr.resume();
        return;
      }
      lines.push(line);
    }
    throw new Error(`the server exited: ${lines.join("\n")}`);
  }

  async kill(): Promise<void> {
    if (this.#process?.kill("SIGKILL")) await once(this.#process, "exit");
  }

  async close(): Promise<void> {
    await this.kill();
    await rm(this.#directory, { recursive: true });
  }
}
