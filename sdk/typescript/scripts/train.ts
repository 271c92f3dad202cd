// The workload that `build-with-pgo` profiles. build_support/train.py is the same for Python.

import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { App } from "../dist/index.js";

const CONCURRENCY = 32;
const ROUND_COUNT = 10;
const STEP_COUNT = 15;

await using directory = await mkdtempDisposable(join(tmpdir(), "runlog-"));
await using app = new App({ data: directory.path });

const lookUp = ({ order }: { order: number }) => ({ order, note: "In transit. ".repeat(order) });
const tool = app.tool("look_up", {}, lookUp);

app.provider("scripted", (call) => {
  if (call.request.messages.at(-1)?.role !== "tool") {
    const toolCall = { name: tool.name, arguments: { order: 40 } };
    return { message: { role: "assistant", tool_calls: [toolCall] } };
  }
  const words = ["The ", "order ", "is ", "in ", "transit."];
  for (const word of words) call.pushText(word);
  return words.join("");
});
const support = app.agent("support", { model: "scripted/m", tools: [tool], stream: true });

const runSteps = app.function("run_steps", async (ctx) => {
  for (let order = 0; order < STEP_COUNT; order++) {
    await ctx.step("look_up_order", lookUp, { arguments: { order } });
    await ctx.step("format_id", () => `order-${order}`);
  }
});

const runCalls = app.function("run_calls", { agents: [support] }, async (ctx) => {
  await Promise.all([1, 2, 3].map((order) => ctx.call(tool, { order })));
  return ctx.child(support, { task: "Where is my order?" });
});

async function runRounds(): Promise<void> {
  for (let round = 0; round < ROUND_COUNT; round++) {
    (await app.run(runSteps)).unwrap();
    const run = await app.start(runCalls);
    await Array.fromAsync(run.events());
    (await run.result()).unwrap();
  }
}

await Promise.all(Array.from({ length: CONCURRENCY }, runRounds));
