// Serves an agent of the AI SDK, on the store that the test has open.

import { Output, tool, ToolLoopAgent } from "ai";
import { z } from "zod";

import { addAgent } from "../../src/ai/index.ts";
import { App } from "../../src/index.ts";
import { performEffect } from "./effects.ts";

const inputSchema = z.object({});
const agent = new ToolLoopAgent({
  id: "clerk",
  model: "test/a",
  instructions: `You are process ${process.pid}.`,
  output: Output.object({ schema: z.object({ done: z.boolean() }) }),
  tools: {
    search: tool({ inputSchema, replay: "safe", execute: () => performEffect("search") }),
    notify: tool({ inputSchema, execute: () => performEffect("notify") }),
    charge: tool({ inputSchema, execute: () => performEffect("charge") }),
    refund: tool({ inputSchema, needsApproval: true, execute: () => performEffect("refund") }),
  },
});

const app = new App({ leaseTtlMs: 1000 });
addAgent(app, agent);
await app.start("clerk", "Go.", { runId: "only" });
await app.serve();
