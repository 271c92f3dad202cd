import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { once } from "node:events";
import { after, test } from "node:test";
import { setTimeout } from "node:timers/promises";

import { z } from "zod";

import * as runlog from "../src/index.ts";
import { Kit, type ScriptedReply } from "../src/testing.ts";

const DAY_MS = 86_400_000;

class PaymentError extends Error {
  code = 402;
}

// The tests share a server. Each declares its own functions, which replaces the worker.
const app = new runlog.App({ errorClasses: [PaymentError] });
const replies: ScriptedReply[] = [];
const kit = new Kit(app, { replies: () => replies.shift() ?? "unscripted" });
after(() => kit.close());

async function getApproval(run: runlog.Run): Promise<runlog.v1.Approval> {
  await kit.waitForEvent(run, "aaa.approval.requested");
  return (await Array.fromAsync(run.approvals()))[0];
}

test("an agent calls a tool that has a schema and an approval condition", async () => {
  const input = z.object({
    amount: z
      .number()
      .describe("In dollars")
      .transform((n) => n * 100),
  });
  const options = { description: "Refunds.", input, requiresApproval: "arguments.amount > 100" };
  const refund = app.tool("refund", options, ({ amount }, task) => {
    assert.equal(runlog.getTask(), task);
    return { cents: amount, user: task.user };
  });
  const outputSchema = z.object({ done: z.boolean() });
  const support = app.agent("support", { model: "test/a", tools: [refund], outputSchema });
  replies.push(
    ...[5, 500].map((amount) => ({ name: "refund", arguments: { amount } })),
    '{"done":true}',
  );

  const run = await kit.start(support, "Refund me.", { user: "ann" });
  const approval = await getApproval(run);
  assert.deepEqual(approval.arguments, { amount: 500 });
  await run.approve(approval.callId, { amount: 50 });

  assert.deepEqual((await kit.wait(run)).output, { done: true });
  const { messages, tools } = kit.model.requests.at(-1) ?? assert.fail();
  const results = messages
    .filter(({ role }) => role === "tool")
    .map(({ content }) => content ?? "");
  assert.match(results[0], /"cents": ?500,/);
  assert.match(results[1], /"cents": ?5000, ?"user": ?"ann"/);
  assert.deepEqual(tools[0].parameters?.properties, {
    amount: { type: "number", description: "In dollars" },
  });
});

test("replays repeat no step, and keep types, records and the caller's context", async () => {
  const storage = new AsyncLocalStorage<string>();
  const effects: unknown[] = [];
  const recorded = new Set<number>();
  let executionCount = 0;
  const double = app.tool("double", {}, ({ n }: { n: number }) => n * 2);
  const child = app.function("child", (ctx, { n }: { n: number }) => ctx.call(double, { n }));
  const parent = app.function("parent", { agents: [child] }, async (ctx) => {
    executionCount++;
    const start = ctx.now();
    recorded.add(ctx.record("random", Math.random));
    const date = await storage.run("caller", () =>
      ctx.step("first", () => new Date(effects.push(storage.getStore()))),
    );
    await ctx.sleep(DAY_MS);
    const values = await Promise.all([
      ctx.child(child, { n: 4 }),
      ctx.step("second", () => effects.push(2)),
    ]);
    return [date.getTime(), ...values, ctx.now().getTime() - start.getTime() >= DAY_MS];
  });
  assert.deepEqual((await kit.run(parent)).unwrap(), [1, 8, 2, true]);
  assert.deepEqual(effects, ["caller", 2]);
  assert.ok(executionCount > 3);
  assert.equal(recorded.size, 1);
});

test("a race has the same winner in every replay", async () => {
  const winners = new Set<string>();
  const slowStep = Promise.withResolvers<string>();
  const race = app.function("race", async (ctx) => {
    const steps = [ctx.step("slow", () => slowStep.promise), ctx.step("fast", () => "fast")];
    winners.add(await Promise.race(steps));
    slowStep.resolve("slow");
    await Promise.all(steps);
    await ctx.sleep(1);
  });
  assert.equal((await kit.run(race)).kind, "success");
  assert.deepEqual([...winners], ["fast"]);
});

test("a wait that has timed out consumes no signal", async () => {
  const order = app.function("order", async (ctx) => {
    for (let timeoutCount = 0; ; timeoutCount++) {
      try {
        const wait = () => ctx.signal("shop.paid", z.object({ amount: z.number() }));
        return {
          timeoutCount,
          ...(await ctx.withTimeout(DAY_MS, () => ctx.withTimeout(9 * DAY_MS, wait))),
        };
      } catch (error) {
        assert.ok(error instanceof runlog.TimeoutError);
      }
    }
  });
  const run = await kit.start(order);
  await kit.advanceTime(2.5 * DAY_MS);
  await run.signal("shop.paid", { amount: 3 });
  assert.deepEqual((await kit.wait(run)).value, { timeoutCount: 2, amount: 3 });
});

test("an error keeps its class and stack through a step, a child and the outcome", async () => {
  function chargeCard(): never {
    throw new PaymentError("declined");
  }
  const charge = app.function("charge", async (ctx) => {
    // It fails while the function awaits something else.
    const charged = ctx.step("charge", chargeCard);
    await ctx.sleep(1000);
    await charged;
  });
  const checkout = app.function("checkout", { agents: [charge] }, (ctx) => ctx.child(charge));
  const outcome = await kit.run(checkout);
  assert.deepEqual([outcome.kind, outcome.reason], ["failed", "PaymentError: declined"]);
  assert.throws(
    () => outcome.unwrap(),
    (error) =>
      error instanceof PaymentError &&
      error.code === 402 &&
      /at chargeCard/.test(error.stack ?? ""),
  );
});

test("a step is retried, times out, and cannot use the context", async () => {
  const aborted = Promise.withResolvers<unknown>();
  const steps = app.function("steps", async (ctx) => {
    const flaky = (_: object, { attempt }: runlog.Task) => {
      if (attempt === 1) throw new runlog.ToolError("busy", { retryable: true });
      return attempt;
    };
    const hang = (_: object, { signal }: runlog.Task) =>
      once(signal, "abort").then(aborted.resolve);
    return [
      await ctx.step("flaky", flaky, { atLeastOnce: true }),
      await ctx.step("hang", hang, { timeoutMs: 300 }).catch((error: Error) => error.name),
      await ctx.step("nested", () => ctx.sleep(1)).catch((error: Error) => error.message),
    ];
  });
  const [attempt, timeout, nested] = (await kit.run(steps)).unwrap();
  assert.deepEqual([attempt, timeout], [2, "ToolTimeoutError"]);
  assert.match(String(nested), /a step cannot use its function's context/);
  await aborted.promise;
});

test("a step receives corrected arguments, or fails if it cannot", async () => {
  const options = { arguments: { amount: 9, date: new Date(7) }, requiresApproval: true };
  const pay = app.function("pay", (ctx, { readsArguments }: { readsArguments: boolean }) =>
    ctx.step(
      "pay",
      readsArguments ? ({ amount, date }) => amount + date.getTime() : () => 0,
      options,
    ),
  );
  const outcomes = [];
  for (const readsArguments of [true, false]) {
    const run = await kit.start(pay, { readsArguments });
    await run.approve((await getApproval(run)).callId, { amount: 1, date: new Date(7).toJSON() });
    outcomes.push(await kit.wait(run));
  }
  assert.equal(outcomes[0].value, 8);
  assert.match(outcomes[1].reason ?? "", /^InvalidArguments: the step cannot use corrected/);
});

test("a function holds a conversation, asks a person and streams tokens", async () => {
  const lookup = app.tool("lookup", {}, () => "found");
  const chat = app.function("chat", { model: "test/a", askUser: true }, async (ctx) => {
    const first = await ctx.ask(await ctx.askUser("Topic?"), { tools: [lookup] });
    const results = await Promise.all(first.toolCalls.map((call) => ctx.callForModel(call)));
    const responseSchema = z.object({ n: z.number() });
    const second = await ctx.ask(results, { after: first, responseSchema, stream: true });
    return second.parse(responseSchema);
  });
  replies.push({ name: "lookup", arguments: {} }, '{"n":1}');
  const run = await kit.start(chat);
  const tokens = Array.fromAsync(run.tokens());
  let questions;
  while (!(questions = await Array.fromAsync(run.questions())).length) await setTimeout(20);
  await run.answer(questions[0].callId, "Rust");
  assert.deepEqual((await kit.wait(run)).value, { n: 1 });
  assert.equal((await tokens).map((token) => token.text).join(""), '{"n":1}');
  assert.deepEqual(
    kit.model.requests.at(-1)?.messages.map((m) => m.content),
    ["Rust", null, "found"],
  );
});

test("changed code and Park park the run", async (context) => {
  context.mock.method(console, "warn", () => undefined);
  let executionCount = 0;
  const unstable = app.function("unstable", async (ctx) => {
    await ctx.step(executionCount++ === 0 ? "charge" : "reserve", () => 1);
    await ctx.sleep(1);
  });
  const parked = app.function("parked", () => {
    throw new runlog.Park("the schema is outdated");
  });
  await assert.rejects(app.run(unstable), {
    name: "RunParkedError",
    message: /charge.*reserve|reserve.*charge/,
  });
  await assert.rejects(app.run(parked), {
    name: "RunParkedError",
    message: /the schema is outdated/,
  });
});

test("the client maps errors, aborts calls and uploads payloads", async () => {
  await assert.rejects(app.client.getRun({ runId: "missing" }), runlog.NotFoundError);
  const run = await kit.start(app.function("idle", (ctx) => ctx.signal("acme.go")));
  await assert.rejects(run.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  await assert.rejects(app.client.forUser("bob").getRun({ runId: run.id }), runlog.RpcError);
  const chunk = Buffer.from(JSON.stringify({ text: "a".repeat(1_100_000) }));
  assert.ok((await app.client.writePayload({ chunk })).payloadId);
  await run.cancel();
});

test("bad input is refused with its cause", async () => {
  const typed = app.function("typed", { input: z.object({ n: z.number() }) }, (_, { n }) =>
    "a".repeat(n),
  );
  const invalid = await kit.run(typed, "text");
  assert.equal(invalid.kind, "invalid_input");
  assert.match(invalid.reason ?? "", /^input: n: /);
  assert.match((await kit.run(typed, { n: 2 ** 20 })).reason ?? "", /returned 1048578 bytes/);
  const misnamed = app.function("misnamed", (ctx) => ctx.step("a b", () => 1));
  assert.match((await kit.run(misnamed)).reason ?? "", /`name` must be/);

  const other = new runlog.App();
  assert.throws(
    () => other.tool("a", { needsApproval: true } as object, () => 1),
    /no option "needsApproval"/,
  );
  assert.throws(() => other.tool("a", { input: z.string() }, () => 1), /must describe an object/);
  assert.throws(
    () => new runlog.App({ server: "http://127.0.0.1:1", data: "." }),
    /embedded store/,
  );
  assert.throws(() => app.function("typed", () => 1), /declared already/);
});
