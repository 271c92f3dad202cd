// The agent loop as a durable function of runlog's TypeScript SDK. It mirrors restate_service.cjs.
// It reads lines of `RUN_ID TURNS`, and answers each with `RUN_ID ANSWER`.

import { createHash } from "node:crypto";
import { createInterface } from "node:readline";

import { App, type Context } from "../../sdk/typescript/dist/index.js";

const KEY_CHARS = 16;
const RESULT_BYTES = 400;

function callTool(key: string): string {
  return createHash("shake128", { outputLength: RESULT_BYTES / 2 })
    .update(key)
    .digest("hex");
}

/** Returns the answer, then the microseconds from the start of each step to that of the next. */
async function runAgent(ctx: Context, { turns }: { turns: number }): Promise<string> {
  const startTimes: number[] = [];
  let last = ctx.runId;
  for (let turn = 0; turn <= turns; turn++) {
    startTimes.push(performance.now());
    last = await ctx.step("model", () => last.slice(0, KEY_CHARS));
    if (turn < turns) {
      startTimes.push(performance.now());
      last = await ctx.step("tool", () => callTool(last));
    }
  }
  const intervals = startTimes.slice(1).map((end, index) => end - startTimes[index]);
  return [last, ...intervals.map((ms) => Math.round(ms * 1000))].join(" ");
}

await using app = new App({ data: process.argv[2] });
const agent = app.function("agent", runAgent);
for await (const line of createInterface({ input: process.stdin })) {
  const [runId, turns] = line.split(" ");
  void app
    .run(agent, { turns: Number(turns) }, { runId })
    .then((outcome) => outcome.text)
    .catch((error: unknown) => JSON.stringify(String(error)))
    .then((answer) => process.stdout.write(`${runId} ${answer}\n`));
}
