// A server with many runs, for `measure.js`.

import { startServer } from "./fixtures.js";
import { buildMapAgent, WAITING_AGENT } from "./run-agents.js";

const RUN_COUNT = Number(process.env.RUNLOG_RUNS ?? 100_000);
const USER_COUNT = 1000;
const CONCURRENCY = 64;
/** With these, the long run has about 20,000 events. */
const [TURN_COUNT, CALLS_PER_TURN] = [132, 50];
const DAY_MS = 86_400_000;

const ENDED_AGENT = { ...WAITING_AGENT, initial: "closed", transitions: {} };
const AGENTS = {
  common: ENDED_AGENT,
  rare: ENDED_AGENT,
  waiting: WAITING_AGENT,
  support: { model: "demo/small" },
  billing: { algorithm: "workflow", nodes: [{ id: "pay", tool: "pay", args: { cents: 250 } }] },
  long: { model: "demo/caller", tools: ["echo"], max_turns: TURN_COUNT + 1 },
};
const FILES = {
  "runlog.yaml": {
    providers: {
      demo: {
        api: "scripted",
        script: "replies.yaml",
        models: {
          small: { price_in_per_mtok: 1, price_out_per_mtok: 4 },
          large: { requests_per_min: 500, tokens_per_min: 200_000 },
        },
      },
    },
    tools: { echo: { command: ["true"] }, pay: { command: ["true"], requires_approval: true } },
    schedules: Object.fromEntries(
      Array.from({ length: 20 }, (_, index) => [
        `yearly-${index}`,
        { cron: "@yearly", agent: "common" },
      ]),
    ),
  },
  "replies.yaml": {
    replies: [
      {
        model: "caller",
        until_turn: TURN_COUNT,
        tool_calls: Array.from({ length: CALLS_PER_TURN }, (_, index) => ({
          name: "echo",
          arguments: { index },
        })),
      },
      { text: "Done." },
    ],
  },
};

/** @param {number} index */
function selectAgent(index) {
  if (index < 5) return "rare";
  if (index % 100 === 1) return "billing";
  return ["waiting", "common", "support"][index % 10] ?? "common";
}

/** Imports 90 days of spend, in each of which a tenth of the users were active. */
async function importUsage({ url }) {
  const today = Math.floor(Date.now() / DAY_MS);
  const lines = Array.from({ length: 90 }, (_, age) => {
    const sums = Array.from({ length: USER_COUNT / 10 }, (_, index) => ({
      user: `user${index * 10 + (age % 10)}`,
      day: today - age - 1,
      agent: `agent${index % 8}`,
      model: `demo/model${index % 3}`,
      ledger: { steps: 4, tokens: 9000, cost: (1 + (index % 8) + (age % 7)) / 100 },
    }));
    const envelope = { specversion: "1.0", id: `usage-${age}`, source: "measure" };
    return JSON.stringify({ ...envelope, type: "runlog.usage", tenant: "default", data: { sums } });
  });
  const headers = { "content-type": "application/octet-stream" };
  const body = lines.join("\n");
  const response = await fetch(`${url}/v1/ImportRuns`, { method: "POST", headers, body });
  const text = await response.text();
  if (!text.includes("event: end")) throw new Error(`ImportRuns failed: ${text}`);
}

async function fillStore(server) {
  const { callRpc } = server;
  for (const [name, agent] of Object.entries(AGENTS)) {
    await callRpc("PutAgent", { definition: JSON.stringify({ ...agent, name }) });
  }
  const input = { task: "Go." };
  let nextIndex = 0;
  const startRuns = async () => {
    for (let index = nextIndex++; index < RUN_COUNT; index = nextIndex++) {
      const [user, labels] = [`user${index % USER_COUNT}`, { batch: String(index % 70) }];
      await callRpc("StartRun", { agent: selectAgent(index), input, user, labels });
    }
  };
  await Promise.all(Array.from({ length: CONCURRENCY }, startRuns));
  await importUsage(server);
  await callRpc("StartRun", { run_id: "short", agent: "support", input });
  await callRpc("StartRun", { run_id: "long", agent: "long", input });
  // Its children are the newest runs, so a list of roots must skip all of them.
  await server.startRun(
    "map",
    buildMapAgent(RUN_COUNT, { agent: "common", max_parallel: 100 }),
    {},
  );
  for (const run_id of ["long", "map"]) await callRpc("WaitRun", { run_id });
}

/**
 * Starts a server on `dataDirectory`, and fills that unless it has been filled.
 * @param {string} dataDirectory
 */
export async function startLargeServer(dataDirectory) {
  const server = await startServer(FILES, { RUNLOG_DATA: dataDirectory });
  if ((await server.callRpc("ListRuns", { page_size: 1 })).runs.length === 0)
    await fillStore(server);
  return server;
}
