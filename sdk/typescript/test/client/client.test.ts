import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";

import {
  AlreadyExistsError,
  Client,
  InvalidArgumentError,
  NotFoundError,
  PermissionDeniedError,
  type Run,
  RunFailedError,
  type StartOptions,
  UnauthenticatedError,
  UnavailableError,
  type v1,
} from "../../src/client/index.ts";
import { TestServer } from "./server.ts";

const AGENTS = [
  "{name: desk, model: demo/m, tools: [refund], ask_user: true, stream: true}",
  "{name: gate, algorithm: fsm, initial: a, terminal: [b], transitions: {a: {test.open: b}}}",
];

const server = new TestServer();
let client: Client;

before(async () => {
  await server.start();
  client = new Client(server.url, { token: "root" });
  for (const definition of AGENTS) await client.putAgent({ definition });
});

after(() => server.close());

async function waitForEvent(run: Run, type: string): Promise<v1.Event> {
  for await (const event of run.events()) if (event.type === type) return event;
  assert.fail(`the run ended without ${type}`);
}

/** A client whose first request for each RPC reaches the server, but whose response is lost. */
function createLossyClient(): Client {
  const seenUrls = new Set<string>();
  const fetchWithLoss: typeof fetch = async (url, init) => {
    const response = await fetch(url, init);
    if (seenUrls.has(String(url))) return response;
    seenUrls.add(String(url));
    await response.body?.cancel();
    throw new TypeError("fetch failed");
  };
  return new Client(server.url, { token: "root", fetch: fetchWithLoss });
}

/** A client whose streams end without their `end` event, after their first event or preview. */
function createInterruptedClient(): { client: Client; getInterruptionCount: () => number } {
  let interruptionCount = 0;
  const fetchWithInterruption: typeof fetch = async (url, init) => {
    const response = await fetch(url, init);
    if (response.headers.get("content-type") !== "text/event-stream") return response;
    let text = "";
    const decoder = new TextDecoder();
    const interrupter = new TransformStream<Uint8Array, Uint8Array>({
      transform(chunk, controller) {
        // Single bytes split lines and characters.
        for (const byte of chunk) controller.enqueue(Uint8Array.of(byte));
        text += decoder.decode(chunk, { stream: true });
        if (/"seq":\d.*\n\n/.test(text)) {
          interruptionCount++;
          controller.terminate();
        }
      },
    });
    return new Response(response.body?.pipeThrough(interrupter), response);
  };
  return {
    client: new Client(server.url, { token: "root", fetch: fetchWithInterruption }),
    getInterruptionCount: () => interruptionCount,
  };
}

test("there is a method for every RPC except Work", () => {
  const service = new URL("../../../../proto/runlog/v1/engine.proto", import.meta.url);
  const names = [...readFileSync(service, "utf8").matchAll(/^ *rpc (\w)(\w+)/gm)].map(
    ([, initial = "", rest = ""]) => initial.toLowerCase() + rest,
  );
  assert.deepEqual(
    names.filter((name) => !(name in client)),
    ["work"],
  );
});

test("messages are in camel case, and payloads and maps keep their keys", async () => {
  const options: StartOptions = {
    runId: "typed",
    maxSteps: 5,
    deadlineMs: 90_500,
    priority: "high",
    labels: { order_id: "A1" },
    meta: { plan_name: "trial" },
  };
  const outcome = await client.run("desk", "Hello", options);
  assert.deepEqual([outcome.kind, outcome.text], ["success", "Heard: Hello"]);
  assert.throws(() => outcome.output, /sets no output_schema/);
  const state = await client.attach("typed").getState();
  assert.deepEqual(
    [state.budget?.maxSteps, state.budget?.deadlineS, state.priority, state.labels, state.meta],
    [5, 90.5, "high", options.labels, options.meta],
  );
  assert.ok(state.startedAt instanceof Date);
  const filter = { labels: { order_id: "A1" }, since: state.startedAt };
  assert.equal((await Array.fromAsync(client.listRuns(filter))).length, 1);
  const events = client.attach("typed").history(0, { types: ["aaa.run.*"] });
  assert.deepEqual((await Array.fromAsync(events))[0]?.data.input, { task: "Hello" });
  const fork = await client.attach("typed").fork(0, { runId: "forked" });
  assert.deepEqual([fork.id, (await fork.result()).text], ["forked", "Heard: Hello"]);
});

test("lists follow their pages, and a bulk operation can be awaited", async () => {
  const labels = { suite: "pages" };
  const runs = await Promise.all([1, 2, 3].map(() => client.start("gate", {}, { labels })));
  assert.equal((await Array.fromAsync(client.listRuns({ labels, pageSize: 1 }))).length, 3);
  assert.equal((await client.call("ListRuns", { labels, pageSize: 1 })).runs.length, 1);
  const { operation } = await client.startBulkOperation({ action: "cancel", filter: { labels } });
  assert.equal((await client.waitForBulkOperation(operation?.operationId ?? "")).appliedRuns, 3);
  const outcome = await runs[0]?.result();
  assert.equal(outcome?.kind, "cancelled");
  assert.throws(() => outcome.text, RunFailedError);
});

test("errors have a class, a code and a reason", async () => {
  const run = await client.forUser("ann").start("gate");
  await assert.rejects(client.forUser("bob").attach(run.id).getState(), NotFoundError);
  await assert.rejects(client.forTenant("other").attach(run.id).result(), NotFoundError);
  await assert.rejects(client.attach("absent").events().next(), NotFoundError);
  await assert.rejects(client.withToken("invalid").getCaller(), UnauthenticatedError);
  await assert.rejects(client.withToken("reader").start("gate"), PermissionDeniedError);
  const conflict = client.start("desk", "Hello", { runId: run.id });
  await assert.rejects(conflict, AlreadyExistsError);
  await assert.rejects(conflict, { code: "ALREADY_EXISTS", reason: "RUN_EXISTS" });
  const tokenClient = new Client(server.url, { token: () => Promise.resolve("reader") });
  assert.equal((await tokenClient.getCaller()).subject, "reader");
});

test("input that would silently drop a limit or a restriction is rejected", async () => {
  const misspelledOptions = { max_cost: 1 } as StartOptions;
  await assert.rejects(client.start("gate", {}, misspelledOptions), /no field "max_cost"/);
  await assert.rejects(client.start("gate", {}, { maxCost: NaN }), InvalidArgumentError);
  await assert.rejects(client.start("gate", {}, { deadlineMs: -1 }), /deadlineMs/);
  await assert.rejects(client.listRuns({ since: new Date("x") }).next(), /since/);
  assert.throws(() => client.forUser(undefined as unknown as string), /user/);
  assert.throws(() => new Client("localhost:7470"), /http or https/);
});

test("a person approves, denies and answers in a session", async () => {
  const session = await client.openSession("desk", { title: "Orders" });
  const turn = await session.send("refund");
  await waitForEvent(turn, "aaa.approval.requested");
  const [approval] = await Array.fromAsync(session.approvals());
  assert.deepEqual(approval?.arguments, { cents: 9 });
  const queuedMessage = await session.submit("ask", { onBusy: "enqueue" });
  assert.equal(queuedMessage.status, "queued");
  await assert.rejects(session.send("Hello"), { reason: "SESSION_BUSY" });
  await turn.approve(approval.callId, { cents: 4 });
  assert.match((await turn.result()).text, /"cents":4/);

  const questionTurn = await queuedMessage.turn();
  await waitForEvent(questionTurn, "runlog.question.asked");
  const [question] = await Array.fromAsync(session.questions());
  await questionTurn.answer(question?.callId ?? "", "A1");
  assert.equal((await questionTurn.result()).text, "Heard: A1");

  const deniedTurn = await session.send("refund");
  const request = await waitForEvent(deniedTurn, "aaa.approval.requested");
  await deniedTurn.deny(request.data.call_id as string, "Too late");
  assert.match((await deniedTurn.result()).text, /Too late/);
  await session.close();
});

test("a call whose response is lost takes effect once, also with a large payload", async () => {
  const lossyClient = createLossyClient().forUser("lossy");
  const text = "é".repeat(600_000);
  const run = await lossyClient.start("gate", { text });
  await run.signal("test.note");
  await lossyClient.append({ runId: run.id, events: [{ type: "test.large", data: { text } }] });
  const session = await lossyClient.openSession("desk");
  await (await session.send("Hello")).result();

  const runs = await Array.fromAsync(client.listRuns({ user: "lossy" }));
  const expectedIds = [run.id, session.id, `${session.id}:t0`];
  assert.deepEqual(runs.map(({ runId }) => runId).sort(), expectedIds.sort());
  const [note, large, ...others] = await Array.fromAsync(run.history(0, { types: ["test.*"] }));
  assert.deepEqual([note?.type, large?.data.text === text, others], ["test.note", true, []]);
});

test("tokens and a message's events arrive once across interruptions", async () => {
  const { client, getInterruptionCount } = createInterruptedClient();
  const run = await client.start("desk", "flaky");
  const texts = [""];
  for await (const token of run.tokens()) {
    if (token.kind === "reset") texts.unshift("");
    else texts[0] += token.text;
  }
  assert.equal(texts.length, 2);
  assert.equal(texts[0], "Déjà vu 🙂 once more");
  assert.match(texts[1] ?? "", /^A /);
  assert.ok(getInterruptionCount() > 1);

  const session = await client.openSession("desk");
  const responses = await Array.fromAsync(
    client.sendMessage({ sessionId: session.id, text: "flaky" }),
  );
  const seqs = responses.flatMap(({ events }) => events.map(({ seq }) => seq));
  const { nextSeq } = await client.attach(`${session.id}:t0`).getState();
  assert.deepEqual(seqs, [...Array(nextSeq).keys()]);
  assert.equal(responses.at(-1)?.reply?.data.text, "Déjà vu 🙂 once more");
});

test("a wait, a watch and a subscription continue after the server is killed", async () => {
  const run = await client.start("gate");
  const subscription = client.subscribe({ types: ["test.*"] });
  await subscription.next();
  const [outcome, events] = [run.result(), Array.fromAsync(run.events())];
  await run.signal("test.note");
  await server.kill();
  await Promise.all([server.start(), run.signal("test.open")]);
  assert.equal((await outcome).kind, "success");
  assert.deepEqual(await events, await Array.fromAsync(run.history()));
  const types = [];
  for await (const response of subscription) {
    types.push(...response.events.map(({ type }) => type));
    if (types.includes("test.open")) break;
  }
  assert.deepEqual(types, ["test.note", "test.open"]);
});

test("an export can be imported", async () => {
  const { runId } = await client.run("desk", "Hello");
  const responses = await Array.fromAsync(client.exportRuns({ runIds: [runId] }));
  const chunk = new TextEncoder().encode(responses.map(({ text }) => text).join(""));
  await client.eraseRun({ runId, delete: true });
  await Array.fromAsync(client.importRuns({ chunk, resume: true }));
  assert.equal((await client.attach(runId).result()).text, "Heard: Hello");
});

test("a signal aborts a wait, a stream and a backoff with its reason", async () => {
  const run = await client.start("gate");
  const fetchLimited = () => {
    const error = { code: "RESOURCE_EXHAUSTED", message: "", retry_after_ms: 3_600_000 };
    return Promise.resolve(Response.json({ error }, { status: 429 }));
  };
  const limitedClient = new Client(server.url, { fetch: fetchLimited, retryTimeoutMs: Infinity });
  const signal = AbortSignal.timeout(200);
  const results = await Promise.allSettled([
    run.result({ signal }),
    Array.fromAsync(run.events(0, { signal })),
    limitedClient.getCaller({}, { signal }),
  ]);
  assert.deepEqual(results, Array(3).fill({ status: "rejected", reason: signal.reason }));
  assert.equal((await run.getState()).status, "running");
});

test("the client fails over from a proxy's error, until its retry timeout", async () => {
  const proxyUrl = `${server.url}/proxy`;
  const options = {
    token: "root",
    fetch: ((url, init) =>
      String(url).startsWith(`${proxyUrl}/v1/`)
        ? Promise.resolve(new Response("<h1>Bad gateway</h1>", { status: 502 }))
        : fetch(url, init)) satisfies typeof fetch,
  };
  assert.equal((await new Client([proxyUrl, server.url], options).getCaller()).subject, "root");
  const failure = new Client(proxyUrl, { ...options, retryTimeoutMs: 50 }).getCaller();
  await assert.rejects(failure, UnavailableError);
  await assert.rejects(failure, /HTTP 502/);
});
