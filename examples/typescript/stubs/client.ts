// Runs a stored agent and follows its log: `node dist/client.js URL AGENT INPUT_JSON`.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import { type Client, Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { Engine } from "./gen/runlog/v1/engine_pb.js";

/** The status codes that Connect reports for an unavailable server or a lost connection. */
const RETRYABLE_CODES = [Code.Unavailable, Code.Aborted, Code.Canceled, Code.Internal];
const MAX_FAILURES = 120;

/** Prints each event once, and reconnects as needed, until the run ends. */
async function printEvents(engine: Client<typeof Engine>, runId: string): Promise<void> {
  let fromSeq = 0n;
  for (let failureCount = 0; ; failureCount++) {
    try {
      for await (const { events } of engine.watchRun({ runId, fromSeq })) {
        failureCount = 0;
        for (const event of events) {
          console.error(event.seq.toString(), event.type);
          fromSeq = event.seq + 1n;
        }
      }
      return;
    } catch (error) {
      const isRetryable = RETRYABLE_CODES.includes(ConnectError.from(error).code);
      if (!isRetryable || failureCount >= MAX_FAILURES) throw error;
      await sleep(500);
    }
  }
}

async function main(baseUrl: string, agent: string, input: string): Promise<number> {
  const engine = createClient(Engine, createGrpcTransport({ baseUrl }));
  // A client-generated run id makes the start idempotent.
  const runId = randomUUID();
  await engine.startRun({ agent, runId, input });
  await printEvents(engine, runId);
  const outcome = (await engine.getRun({ runId })).run?.outcome;
  console.log(outcome?.reason ?? outcome?.value);
  return outcome?.kind === "success" ? 0 : 1;
}

const args = process.argv.slice(2);
if (args.length === 3) {
  process.exitCode = await main(args[0], args[1], args[2]);
} else {
  console.error("usage: node dist/client.js URL AGENT INPUT_JSON");
  process.exitCode = 2;
}
