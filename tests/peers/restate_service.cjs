// The agent loop as a Restate service. It mirrors workload.py.
"use strict";

const { createHash } = require("node:crypto");
const http2 = require("node:http2");
const restate = require("@restatedev/restate-sdk");

const KEY_CHARS = 16;
const RESULT_BYTES = 400;

/** @type {(key: string) => string} */
function callTool(key) {
  return createHash("shake128", { outputLength: RESULT_BYTES / 2 }).update(key).digest("hex");
}

/**
 * Returns the answer, then the microseconds from the start of each step to that of the next.
 * @type {(ctx: restate.Context, input: {runId: string, turns: number}) => Promise<string>}
 */
async function run(ctx, { runId, turns }) {
  /** @type {number[]} */
  const startTimes = [];
  let last = runId;
  for (let turn = 0; turn <= turns; turn++) {
    startTimes.push(performance.now());
    last = await ctx.run("model", () => last.slice(0, KEY_CHARS));
    if (turn < turns) {
      startTimes.push(performance.now());
      last = await ctx.run("tool", () => callTool(last));
    }
  }
  const intervals = startTimes.slice(1).map((end, index) => end - startTimes[index]);
  return [last, ...intervals.map((ms) => Math.round(ms * 1000))].join(" ");
}

const agent = restate.service({ name: "agent", handlers: { run } });
const [host, port] = process.argv.slice(2);
http2.createServer(restate.createEndpointHandler({ services: [agent] })).listen(Number(port), host);
