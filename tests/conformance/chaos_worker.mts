// The chaos test's TypeScript worker: `node chaos_worker.mts URLS NAME LEASE_TTL_MS FUNCTION`.
// It serves the same tools, model and function as tests/src/bin/test_worker.rs.

import { appendFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

import { App, type Task, ToolError } from "../../sdk/typescript/dist/index.js";

type EffectArguments = Record<"label", string> & Record<"sleep_ms", number>;
type Call = [name: string, input: EffectArguments];

const [urls = "", workerName = "", leaseTtlMs, functionName = ""] = process.argv.slice(2);
const app = new App({
  server: urls.split(","),
  name: workerName,
  leaseTtlMs: Number(leaseTtlMs),
  transcriptCacheBytes: 1 << 20,
});

async function recordEffect(input: EffectArguments, task: Task): Promise<string> {
  const words = [input.label, task.attempt, task.idempotencyKey, workerName];
  appendFileSync("effects", `${words.join(" ")}\n`);
  await setTimeout(input.sleep_ms);
  return `did ${input.label}`;
}

app.tool("once", {}, recordEffect);
app.tool("again", { atLeastOnce: true }, recordEffect);

app.provider("pseudo", ({ request: { messages } }) => {
  const turns = JSON.parse(messages[0]?.content ?? "") as Call[][];
  const calls = turns[messages.filter(({ role }) => role === "assistant").length];
  if (!calls) return "done";
  const toolCalls = calls.map(([name, input]) => ({ name, arguments: input }));
  return { message: { role: "assistant", tool_calls: toolCalls } };
});

app.function(functionName, { tools: [] }, async (ctx, { calls }: { calls: Call[] }) => {
  for (const [name, input] of calls) {
    const options = { arguments: input, atLeastOnce: name === "again" };
    await ctx.step(`${name}_step`, recordEffect, options).catch((error: unknown) => {
      // The audit counts the failures.
      if (!(error instanceof ToolError)) throw error;
    });
  }
});

await app.open();
const serving = app.serve();
console.log("ready");
await serving;
