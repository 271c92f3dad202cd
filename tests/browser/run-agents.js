// Agents that the suites for runs share.

/** An agent that waits for the signal `shop.closed`, and makes no call. */
export const WAITING_AGENT = {
  name: "order",
  algorithm: "fsm",
  initial: "open",
  terminal: ["closed"],
  transitions: { open: { "shop.closed": "closed" } },
};

/** A workflow whose only node is a map of `itemCount` items, with the fields of `node`. */
export function buildMapAgent(itemCount, node) {
  const nodes = [{ id: "each", over: `range(${itemCount})`, max_parallel: itemCount, ...node }];
  return { name: "batch", algorithm: "workflow", nodes };
}
