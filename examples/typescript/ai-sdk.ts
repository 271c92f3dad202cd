// A durable agent of the Vercel AI SDK: `node ai-sdk.ts`. Kill it at any moment, and run it again.

import { tool, ToolLoopAgent } from "ai";
import { App } from "runlog";
import { addAgent } from "runlog/ai";
import { z } from "zod";

const agent = new ToolLoopAgent({
  id: "refunds",
  // `demo` replies from replies.yaml.
  model: "demo/any",
  instructions: "You handle complaints.",
  tools: {
    lookup_order: tool({
      description: "Finds an order.",
      inputSchema: z.object({ order: z.string() }),
      replay: "safe",
      execute: () => ({ total: 24.9, status: "lost in transit" }),
    }),
    refund: tool({
      description: "Refunds an order.",
      inputSchema: z.object({ order: z.string(), amount: z.number() }),
      needsApproval: ({ amount }) => amount > 100,
      execute: ({ order }) => `Order ${order} has been refunded`,
    }),
  },
});

const app = new App();
const refunds = addAgent(app, agent, { budget: { maxSteps: 12 } });
const outcome = await app.run(refunds, "Order A1 never came.", { runId: "second" });
console.log(outcome.text);
