// An agent with two tools: `node support.ts`. Kill it at any moment, and run it again.

import { App } from "runlog";
import { z } from "zod";

const app = new App();
const ORDER_TOTALS = new Map([["A1", 24.9]]);

const lookupOrder = app.tool(
  "lookup_order",
  {
    description: "Finds an order.",
    input: z.object({ order: z.string().describe("The order's id, such as A1.") }),
    atLeastOnce: true,
  },
  ({ order }) => ({ total: ORDER_TOTALS.get(order), status: "lost in transit" }),
);

const refund = app.tool(
  "refund",
  {
    description: "Refunds an order.",
    input: z.object({ order: z.string(), amount: z.number() }),
    requiresApproval: "arguments.amount > 100",
  },
  ({ order, amount }, task) => {
    console.log(`Refunding ${amount.toFixed(2)} with the key ${task.idempotencyKey}`);
    return `Order ${order} has been refunded`;
  },
);

// `demo` replies from replies.yaml. With OPENAI_API_KEY set, try a model such as openai/gpt-6.1-sol.
const support = app.agent("support", {
  model: "demo/any",
  system: "You handle complaints.",
  tools: [lookupOrder, refund],
});

const outcome = await app.run(support, "Order A1 never came.", { runId: "first", maxSteps: 12 });
console.log(outcome.text);
