import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";

import {
  defaultSettingsMiddleware,
  generateText,
  Output,
  streamText,
  tool,
  ToolLoopAgent,
  wrapLanguageModel,
} from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { z } from "zod";

import { addAgent, createModel, makeDurable } from "../src/ai/index.ts";
import { App, type ModelRequest, type Run, type ToolCall } from "../src/index.ts";
import { Kit, type ScriptedReply } from "../src/testing.ts";
import { type Program, waitUntil, Workspace } from "./program.ts";

const app = new App();
const replies: ScriptedReply[] = [];
const kit = new Kit(app, { replies: () => replies.shift() ?? "unscripted" });
after(() => kit.close());

const model = "test/a";
const inputSchema = z.object({});

function buildCall(name: string, input = {}): ToolCall {
  return { name, arguments: input };
}

function listToolResults(request = kit.model.requests.at(-1)): unknown[] {
  return (request?.messages ?? [])
    .filter(({ role }) => role === "tool")
    .map(({ content }) => content);
}

async function waitForApprovals(run: Run, count: number) {
  await waitUntil(async () => (await Array.fromAsync(run.approvals())).length === count);
  return Array.fromAsync(run.approvals());
}

test("tools run in parallel and once, and only new messages are logged", async () => {
  const effects: string[] = [];
  const bothStarted = Promise.withResolvers<undefined>();
  const execute = async ({ city }: { city: string }) => {
    if (effects.push(city) === 2) bothStarted.resolve(undefined);
    await bothStarted.promise;
    return { city };
  };
  const agent = new ToolLoopAgent({
    id: "weather agent",
    model,
    instructions: "Be brief.",
    temperature: 0.5,
    providerOptions: { runlog: { verbosity: "low" }, anthropic: { effort: "low" } },
    output: Output.object({ schema: z.object({ warmest: z.string() }) }),
    tools: {
      weather: tool({ inputSchema: z.object({ city: z.string() }), execute }),
      broken: tool({
        inputSchema,
        execute: (): Promise<string> => Promise.reject(new RangeError("offline")),
      }),
    },
  });
  const calls = ["Oslo", "Rome"].map((city) => buildCall("weather", { city }));
  replies.push([...calls, buildCall("broken")], '{"warmest":"Rome"}');

  const run = await kit.start(addAgent(app, agent), "Compare.", { model: "test/b" });
  const tokens = Array.fromAsync(run.tokens());
  assert.deepEqual((await kit.wait(run)).output, { warmest: "Rome" });
  assert.deepEqual(effects.toSorted(), ["Oslo", "Rome"]);
  assert.deepEqual(listToolResults(), [
    '{"city":"Oslo"}',
    '{"city":"Rome"}',
    "RangeError: offline",
  ]);
  const request = kit.model.requests.at(-1) ?? assert.fail();
  assert.deepEqual(
    [request.model, request.params],
    ["test/b", { temperature: 0.5, verbosity: "low" }],
  );
  assert.deepEqual(request.response_schema?.required, ["warmest"]);
  assert.equal((await tokens).map((token) => token.text).join(""), '{"warmest":"Rome"}');
  const logged = JSON.stringify((await kit.waitForEvent(run, "aaa.llm.requested", 2)).data);
  assert.match(logged, /offline/);
  assert.doesNotMatch(logged, /Compare|Be brief|warmest/);
});

test("each way to ask for approval becomes a runlog approval", async () => {
  const amountSchema = z.object({ amount: z.number().transform((dollars) => dollars * 100) });
  const execute = ({ amount }: { amount: number }) => `${amount} cents`;
  const tools = {
    refund: tool({
      inputSchema: amountSchema,
      needsApproval: ({ amount }) => amount > 1000,
      execute,
    }),
    erase: tool({ inputSchema, execute: () => "erased" }),
    reboot: tool({ inputSchema, execute: () => "rebooted" }),
  };
  const toolApproval = { erase: "user-approval", reboot: "denied" } as const;
  const declared = addAgent(
    app,
    new ToolLoopAgent({ id: "approvals", model, tools, toolApproval }),
  );
  const refunds = [1, 500].map((amount) => buildCall("refund", { amount }));
  replies.push([...refunds, buildCall("erase"), buildCall("reboot")], "Done.");

  const run = await kit.start(declared, "Go.");
  for (const approval of await waitForApprovals(run, 2)) {
    if (approval.name === "erase") await run.deny(approval.callId, "too risky");
    else {
      assert.deepEqual(approval.arguments, { amount: 500 });
      await run.approve(approval.callId, { amount: 20 });
    }
  }
  assert.equal((await kit.wait(run)).text, "Done.");
  assert.match(
    listToolResults().join("|"),
    /^100 cents\|2000 cents\|ApprovalDenied.*too risky.*\|ApprovalDenied/,
  );

  const generic = new ToolLoopAgent({
    id: "generic",
    model,
    tools,
    toolApproval: () => "user-approval",
  });
  replies.push(buildCall("erase"), "Done.");
  const genericRun = await kit.start(addAgent(app, generic), "Go.");
  await genericRun.approve((await waitForApprovals(genericRun, 1))[0].callId);
  await kit.wait(genericRun);
  assert.deepEqual(listToolResults(), ["erased"]);
});

test("a budget stops the loop", async () => {
  const tools = { ping: tool({ inputSchema, execute: () => "pong" }) };
  const declared = addAgent(app, new ToolLoopAgent({ id: "loop", model, tools }), {
    budget: { maxSteps: 2 },
  });
  replies.push(...Array.from({ length: 9 }, () => buildCall("ping")));
  assert.equal((await kit.run(declared, "Go.")).kind, "budget_exceeded");
  assert.ok(replies.splice(0).length >= 7);
});

test("attachments and call options reach the model", async () => {
  const agent = new ToolLoopAgent({
    id: "vision",
    model,
    callOptionsSchema: z.object({ language: z.string() }),
    prepareCall: ({ options, ...call }) => ({ ...call, instructions: `Use ${options.language}.` }),
  });
  const attachments = [
    { type: "image", media_type: "image/png", data: "iVBORw0KGgo=", detail: "low" },
    { type: "file", media_type: "application/pdf", url: "https://example.invalid/a.pdf" },
  ] as const;
  const input = {
    task: "Describe.",
    attachments: [...attachments],
    options: { language: "Dutch" },
  };
  (await kit.run(addAgent(app, agent), input)).unwrap();
  const [system, user] = kit.model.requests.at(-1)?.messages ?? [];
  assert.equal(system.content, "Use Dutch.");
  assert.partialDeepStrictEqual(user.parts, attachments);
});

test("createModel keeps its middleware, and takes tools only in a durable agent", async () => {
  const middleware = defaultSettingsMiddleware({ settings: { seed: 7 } });
  const settings = {
    model: wrapLanguageModel({ model: createModel("test/seeded"), middleware }),
    tools: { ping: tool({ inputSchema, execute: () => "pong" }) },
  };
  const declared = addAgent(app, new ToolLoopAgent({ id: "seeded", ...settings }));
  const unsafe = app.function("unsafe", () => generateText({ ...settings, prompt: "Go." }));
  replies.push(buildCall("ping"), "Done.");
  assert.equal((await kit.run(declared, "Go.")).text, "Done.");
  assert.partialDeepStrictEqual(kit.model.requests.at(-1), {
    model: "test/seeded",
    params: { seed: 7 },
  });
  assert.match((await kit.run(unsafe)).reason ?? "", /tools would run again in each replay/);
});

test("a session gives the agent its earlier turns", async () => {
  addAgent(app, new ToolLoopAgent({ id: "talk", model }));
  await app.open();
  replies.push("Hello.", "Ann.");
  const session = await kit.client.openSession("talk");
  for (const text of ["I am Ann.", "Who am I?"]) await kit.wait(await session.send(text));
  const contents = kit.model.requests.at(-1)?.messages.map(({ content }) => content);
  assert.deepEqual(contents, ["I am Ann.", "Hello.", "Who am I?"]);
});

test("nested agents, prepareStep and streamText use the server", async () => {
  const researcher = makeDurable(new ToolLoopAgent({ id: "researcher", model }));
  const research = tool({
    inputSchema,
    execute: async () => (await researcher.generate({ prompt: "Look." })).text,
  });
  const lead = makeDurable(
    new ToolLoopAgent({
      model,
      tools: { research },
      prepareStep: ({ stepNumber }) => ({ model: `test/s${stepNumber}` }),
    }),
    { toolOptions: { research: { runsAgent: true } } },
  );
  const report = app.function("report", async (ctx) => {
    const { text } = await lead.generate({ prompt: "Go." });
    await ctx.sleep(1);
    return streamText({ model: createModel("test/editor"), prompt: text }).text;
  });
  replies.push(buildCall("research"), "Found.", "Draft.", "Edited.");
  assert.equal((await kit.run(report)).unwrap(), "Edited.");
  const requests = kit.model.requests.slice(-4);
  assert.deepEqual(
    requests.map((request) => request.model),
    ["test/s0", "test/a", "test/s1", "test/editor"],
  );
  assert.deepEqual(listToolResults(requests[2]), ["Found."]);
});

test("an unsupported feature is refused by name, before a request is sent", async () => {
  const search = {
    type: "provider",
    id: "openai.web_search",
    args: {},
    inputSchema,
    isProviderExecuted: true,
  };
  const cases = [
    [{ tools: { search } }, /openai\.web_search/],
    [
      { providerOptions: { openai: { previousResponseId: "a" } } },
      /providerOptions\.openai\.previousResponseId/,
    ],
    [{ headers: { "x-beta": "1" } }, /the header "x-beta"/],
    [{ output: Output.json() }, /JSON output without a schema/],
  ] as const;
  const agents = cases.map(([settings], index) =>
    addAgent(
      app,
      new ToolLoopAgent({ id: `unsupported${index}`, model: "openai/a", ...(settings as object) }),
    ),
  );
  const requestCount = kit.model.requests.length;
  for (const [index, [, expected]] of cases.entries()) {
    const outcome = await kit.run(agents[index], "Go.");
    assert.throws(() => outcome.unwrap(), { name: "UnsupportedFeatureError", message: expected });
  }
  assert.equal(kit.model.requests.length, requestCount);

  const wrapped = wrapLanguageModel({ model: new MockLanguageModelV4(), middleware: {} });
  assert.throws(
    () => addAgent(app, new ToolLoopAgent({ id: "a", model: wrapped })),
    /has middleware/,
  );
  assert.throws(
    () => addAgent(app, new ToolLoopAgent({ id: "a", model, timeout: 5 })),
    /the setting timeout/,
  );
});

test("a kill in each model call, tool and approval repeats nothing", async () => {
  await using workspace = new Workspace();
  workspace.writeFile("runlog.yaml", "providers: {test: {api: worker}}");
  await using host = new App({
    data: join(workspace.directory, ".runlog"),
    config: join(workspace.directory, "runlog.yaml"),
  });
  let worker: Program;
  const killWorker = async () => {
    worker.child.kill("SIGKILL");
    await worker.result;
  };
  const startWorker = () => {
    worker = workspace.startProgram("ai-worker.ts");
  };
  const turns = [["search", "notify"], ["charge"], ["refund"], []];
  const requests: ModelRequest[] = [];
  host.provider("test", async ({ request }) => {
    const calls = turns[requests.push(request) - 1].map((name) => buildCall(name));
    await killWorker();
    startWorker();
    return calls.length > 0
      ? { message: { role: "assistant", tool_calls: calls } }
      : '{"done":true}';
  });
  await host.open();
  const run = host.client.attach("only");
  const countResults = async () =>
    (await Array.fromAsync(run.history(0, { types: ["aaa.tool.completed"] }))).length;

  workspace.writeFile("hold-search");
  workspace.writeFile("hold-charge");
  startWorker();
  for (const [name, resultCount] of [
    ["search", 1],
    ["charge", 2],
  ] as const) {
    await waitUntil(
      async () => workspace.readEffects().includes(name) && (await countResults()) === resultCount,
    );
    await killWorker();
    workspace.removeFile(`hold-${name}`);
    startWorker();
  }
  const [approval] = await waitForApprovals(run, 1);
  await killWorker();
  await run.approve(approval.callId);
  startWorker();

  assert.deepEqual((await run.result()).output, { done: true });
  assert.deepEqual(workspace.readEffects().toSorted(), [
    "charge",
    "notify",
    "refund",
    "search",
    "search",
  ]);
  assert.equal(requests.length, turns.length);
  assert.match(
    listToolResults(requests.at(-1)).join("|"),
    /^search done\|notify done\|OutcomeUnknown.*\|refund done$/,
  );
});
