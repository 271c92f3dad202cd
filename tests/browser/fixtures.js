// A real server in a temporary directory, and a mock model whose stream the test controls.

import { execFile, spawn } from "node:child_process";
import { EventEmitter, on, once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { promisify } from "node:util";

const RUNLOG = String(process.env.RUNLOG);

/** Serves OpenAI's chat API. `waitForRequest` returns the next request's response stream. */
export async function startMockModel() {
  const emitter = new EventEmitter();
  const requests = on(emitter, "request");
  const server = createServer((request, response) => {
    request.resume().on("end", () => emitter.emit("request", response));
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  const waitForRequest = async () => {
    const [response] = (await requests.next()).value;
    response.setHeader("content-type", "text/event-stream");
    const sendChunk = (/** @type {object} */ choice) =>
      response.write(`data: ${JSON.stringify({ choices: [{ index: 0, ...choice }] })}\n\n`);
    return {
      sendText: (/** @type {string} */ content) => sendChunk({ delta: { content } }),
      sendReasoning: (/** @type {string} */ reasoning) => sendChunk({ delta: { reasoning } }),
      disconnect: () => response.destroy(),
      /** Answers 503, and asks for the next attempt after `delaySeconds`. */
      reject: (/** @type {number} */ delaySeconds) =>
        response.writeHead(503, { "retry-after": delaySeconds }).end(),
      /** With `content_filter`, the call fails and is not retried. */
      finish: (finish_reason = "stop") => {
        sendChunk({ delta: {}, finish_reason });
        response.end("data: [DONE]\n\n");
      },
    };
  };
  return { url: `http://127.0.0.1:${server.address().port}/v1`, waitForRequest };
}

/**
 * @param {Record<string, object | string>} files `runlog.yaml`, and the files that it references.
 * @param {Record<string, string>} [variables] Added to the server's environment.
 */
export async function startServer(files, variables) {
  const cwd = await mkdtemp(join(tmpdir(), "runlog-console-"));
  const { PATH, LD_LIBRARY_PATH } = process.env;
  const options = { cwd, env: { PATH, LD_LIBRARY_PATH, TMPDIR: cwd, ...variables } };
  for (const [name, content] of Object.entries(files)) {
    await writeFile(
      join(cwd, name),
      typeof content === "string" ? content : JSON.stringify(content),
    );
  }

  /** @param {string} address */
  async function spawnServer(address) {
    const child = spawn(RUNLOG, ["serve", "--listen", address], options);
    const stderrLines = [];
    for await (const line of createInterface(child.stderr)) {
      const url = /listening on (http:[\w/.:]+)/.exec(line)?.[1];
      if (url) return { url, child: (child.stderr.resume(), child) };
      stderrLines.push(line);
    }
    throw new Error(`the server exited: ${stderrLines.join("\n")}`);
  }
  let { url, child } = await spawnServer("127.0.0.1:0");
  const kill = () => child.kill("SIGKILL") && once(child, "exit");
  process.on("exit", () => child.kill("SIGKILL"));

  /** Runs a CLI command on the server's data directory, and returns its standard output. */
  const runCommand = async (/** @type {string[]} */ ...args) =>
    (await promisify(execFile)(RUNLOG, args, { ...options, maxBuffer: 1 << 26 })).stdout.trim();
  /**
   * @param {string} rpc
   * @param {object} request
   * @param {Record<string, string>} [headers]
   */
  async function callRpc(rpc, request, headers) {
    const response = await fetch(`${url}/v1/${rpc}`, {
      method: "POST",
      headers: { "content-type": "application/json", ...headers },
      body: JSON.stringify(request),
    });
    if (!response.ok) throw new Error(`${rpc} failed: ${await response.text()}`);
    return response.json();
  }
  return {
    url,
    callRpc,
    sendSignal: (/** @type {string} */ signal) => child.kill(signal),
    runCommand,
    kill,
    restart: async () => ({ child } = await spawnServer(new URL(url).host)),
    readFile: (/** @type {string} */ name) => readFile(join(cwd, name), "utf8").catch(() => ""),
    /**
     * Starts a run, and does not wait for it.
     * @param {string} id
     * @param {object} agent
     * @param {object} input
     */
    startRun: (id, agent, input) =>
      callRpc("StartRun", { run_id: id, definition: JSON.stringify(agent), input }),
    async close() {
      await kill();
      await rm(cwd, { recursive: true });
    },
  };
}
