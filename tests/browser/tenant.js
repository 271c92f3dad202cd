// A tenant of its own for a test, so that its listings have no other test's items.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { TIMEOUT_MS } from "./browser.js";
import { addFixtures, server } from "./harness.js";

const POLL_INTERVAL_MS = 50;
const tenantNames = new Set();

export const PAYMENT_TOOLS = {
  pay: {
    command: ["cat"],
    requires_approval: true,
    parameters: { type: "object", properties: { cents: { type: "integer" } } },
  },
  pay_soon: { command: ["cat"], requires_approval: true, approval_expiry_s: 4 },
  wire: { command: ["sh", "-c", "kill -9 $$"] },
};

addFixtures({ tools: PAYMENT_TOOLS });

/** Polls `check` until it returns a truthy value, and returns that. */
export async function waitUntil(check) {
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline;) {
    const value = await check();
    if (value) return value;
    await sleep(POLL_INTERVAL_MS);
  }
  throw new Error(`timed out: ${check}`);
}

/** @param {(rpc: string, request: object) => Promise<any>} callRpc */
export function createClient(callRpc) {
  const startRun = (run_id, agent, fields) =>
    callRpc("StartRun", { run_id, definition: JSON.stringify(agent), ...fields });
  return {
    callRpc,
    startRun,
    /** Starts a workflow whose one node is `node`, by default a call to `pay` with the input. */
    startCall(run_id, fields, node) {
      const nodes = [{ id: "call", tool: "pay", args: { cents: "${input.cents}" }, ...node }];
      const agent = { name: "billing", algorithm: "workflow", nodes };
      return startRun(run_id, agent, { input: { cents: 250 }, ...fields });
    },
    waitForApproval: (run_id) =>
      waitUntil(async () => (await callRpc("ListApprovals", { run_id })).approvals[0]),
    waitForRun: async (run_id) => (await callRpc("WaitRun", { run_id })).run,
  };
}

/** @param {string} name */
export function createTenant(name) {
  assert.ok(!tenantNames.has(name), `another test has the tenant "${name}"`);
  tenantNames.add(name);
  const headers = { "runlog-tenant": name };
  return {
    ...createClient((rpc, request) => server.callRpc(rpc, request, headers)),
    buildUrl: (/** @type {string} */ route) => `/?tenant=${name}#${route}`,
  };
}

export function getCard(page, runId) {
  return page.getByRole("article", { name: new RegExp(` in ${runId}$`) });
}
