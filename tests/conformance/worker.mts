// The TypeScript worker of the conformance suite: `node worker.mts URL VERSION`.

import { appendFileSync, existsSync, unlinkSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

import { App, type Context, ToolError } from "../../sdk/typescript/dist/index.js";

const [server, version] = process.argv.slice(2);
const app = new App({ server, leaseTtlMs: 2000 });

function crashIfAsked(point: string): void {
  try {
    unlinkSync(`crash-${point}`);
  } catch {
    return;
  }
  process.kill(process.pid, "SIGKILL");
}

async function perform({ name }: { name: string }): Promise<string> {
  appendFileSync("effects", `${name}\n`);
  crashIfAsked(name);
  while (existsSync(`hold-${name}`)) await setTimeout(20);
  return "done";
}

function describeError(error: unknown): string {
  if (error instanceof ToolError) return error.type;
  throw error;
}

function runStep(ctx: Context, name: string, atLeastOnce = false): Promise<string> {
  return ctx.step(name, perform, { arguments: { name }, atLeastOnce }).catch(describeError);
}

const notify = app.tool("notify", {}, () => perform({ name: "notify" }));
const measure = app.tool("measure", {}, ({ text }: { text: string }) => text.length);
const invoice = app.function("invoice", (ctx) => runStep(ctx, "bill"));

app.function("pipeline", { agents: [invoice], model: "test/model" }, async (ctx) => {
  const reserve = await runStep(ctx, "reserve");
  crashIfAsked("after-reserve");
  const ask = (await ctx.ask("Continue?")).text;
  crashIfAsked("after-ask");
  const [pack, label] = await Promise.all([runStep(ctx, "pack"), runStep(ctx, "label", true)]);
  crashIfAsked("after-pack");
  const notified = await ctx.call(notify).catch(describeError);
  crashIfAsked("after-notify");
  await ctx.sleep(10);
  crashIfAsked("after-sleep");
  const bill = await ctx.child(invoice);
  crashIfAsked("after-bill");
  const ship = await runStep(ctx, "ship");
  crashIfAsked("after-ship");
  return { reserve, ask, pack, label, notify: notified, bill, ship };
});

app.function("order", async (ctx) => {
  const isNew = version === "changed" || (version === "guarded" && ctx.changed("reserve"));
  const first = await runStep(ctx, isNew ? "reserve" : "charge");
  ctx.emit("acme.waiting");
  await ctx.signal("acme.go");
  return [first, await runStep(ctx, "ship")];
});

app.function("block", (ctx, { seconds }: { seconds: number }) =>
  ctx.step("block", () => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, seconds * 1000);
    return "done";
  }),
);

app.function("enlarge", async (ctx, { text }: { text: string }) => {
  const doubled = await ctx.step("double", () => text.repeat(2));
  ctx.emit("acme.waiting");
  const suffix = await ctx.signal<{ text: string }>("acme.go");
  return ctx.call(measure, { text: doubled + suffix.text });
});

await app.open();
const serving = app.serve();
console.log("ready");
await serving;
