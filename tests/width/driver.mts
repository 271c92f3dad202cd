// The TypeScript SDK's worker and clients: `node driver.mts URL`. Each line of standard input is a
// transport and a list of calls, as in interfaces.py. It prints their duration and responses.

import { createInterface } from "node:readline";

import { Client } from "../../sdk/typescript/dist/client/index.js";
import { App } from "../../sdk/typescript/dist/index.js";

type Request = Record<string, unknown>;
type Method = (request: Request) => Promise<unknown> | AsyncIterable<unknown>;
interface TextRecord {
  text: string;
}
interface Input {
  records: TextRecord[];
}

const [server = ""] = process.argv.slice(2);
const app = new App({ server });
const clients = { native: app.client, fetch: new Client(server) };

function markRecord({ record }: { record: TextRecord }): TextRecord {
  return { ...record, text: `${record.text}!` };
}

const mark = app.tool("typescript_mark", {}, markRecord);
const child = app.function("typescript_child", (_, input: { record: TextRecord }) =>
  markRecord(input),
);

app.function("typescript_steps", async (ctx, { records }: Input) => {
  const results = [];
  for (const record of records) {
    results.push(await ctx.step("mark", markRecord, { arguments: { record } }));
  }
  return results;
});

app.function("typescript_parallel_steps", (ctx, { records }: Input) =>
  Promise.all(records.map((record) => ctx.step("mark", markRecord, { arguments: { record } }))),
);

app.function("typescript_children", { agents: [child] }, (ctx, { records }: Input) =>
  Promise.all(records.map((record) => ctx.child(child, { record }))),
);

app.provider("typescript_caller", ({ request: { messages } }) => {
  const results = messages.filter(({ role }) => role === "tool").map(({ content }) => content);
  const line = messages[0]?.content?.split("\n")[results.length];
  if (line === undefined) return results.join("\n");
  const call = { name: mark.name, arguments: { record: JSON.parse(line) } };
  return { message: { role: "assistant", tool_calls: [call] } };
});

app.provider("typescript_streamer", (call) => {
  const words = (call.request.messages[0]?.content ?? "").split(" ").map((word) => `${word} `);
  for (const word of words) call.pushText(word);
  return words.join("");
});

app.agent("typescript_tool_loop", { model: "typescript_caller/m", tools: [mark], maxTurns: 1000 });
app.agent("typescript_stream", { model: "typescript_streamer/m", stream: true });

function convertRequest(request: Request): Request {
  return Object.fromEntries(
    Object.entries(request).map(([name, value]) => [
      name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase()),
      name === "chunk" ? Uint8Array.fromBase64(value as string) : value,
    ]),
  );
}

async function executeCall(client: Client, rpc: string, request: Request): Promise<unknown[]> {
  const run = client.attach(request.runId as string);
  if (rpc === "WatchRun" && request.previews) {
    return [(await Array.fromAsync(run.tokens(), ({ text }) => text)).join("")];
  }
  if (rpc === "ReadEvents") {
    return Array.fromAsync(run.history(0, { types: (request.types ?? []) as string[] }));
  }
  if (rpc === "GetBulkOperation") {
    return [await client.waitForBulkOperation(request.operationId as string)];
  }
  const name = rpc.replace(/^./, (letter) => letter.toLowerCase());
  const response = (Reflect.get(client, name) as Method).call(client, request);
  return response instanceof Promise ? [await response] : Array.fromAsync(response);
}

await app.open();
console.log("ready");
for await (const line of createInterface({ input: process.stdin })) {
  const [transport, calls] = JSON.parse(line) as [keyof typeof clients, [string, Request][]];
  const requests = calls.map(([rpc, request]) => [rpc, convertRequest(request)] as const);
  const [start, responses] = [performance.now(), [] as unknown[][]];
  for (const [rpc, request] of requests) {
    responses.push(await executeCall(clients[transport], rpc, request));
  }
  const result = [(performance.now() - start) / 1000, responses.flat()];
  console.log(
    JSON.stringify(result, (_, value) => (value instanceof Uint8Array ? value.toBase64() : value)),
  );
}
await app.close();
