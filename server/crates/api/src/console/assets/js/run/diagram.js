// The graph of a plan, a workflow, a state machine or a router, with each node's state.

import { formatCount, formatQuantity, formatDuration } from "../format.js";
import { summarizeMap } from "./maps.js";
import { getCutOffState } from "./spans.js";

/** @import { ParsedEvent, RunLog } from "./log.js" */
/** @import { Call } from "./spans.js" */

/** @typedef {{id: string, detail: string, state: string, events: ParsedEvent[], label?: string}} Vertex */
/** @typedef {{from: string, to: string, label: string, isTaken: boolean}} Edge */
/** @typedef {{nodes: Vertex[], edges: Edge[]}} Diagram */

/** @param {Call | undefined} call */
function getCallEvents(call) {
  return [call?.request, call?.result].filter((event) => event !== undefined);
}

/** @param {any} call A call's definition in an agent file. */
function describeCall({ tool, agent, prompt, emit } = {}) {
  if (tool) return `tool ${tool}`;
  if (agent) return `agent ${agent.name ?? (typeof agent === "string" ? agent : "")}`;
  return prompt ? "model" : emit ? `emit ${emit}` : "";
}

/**
 * The calls of each node or state. A tag is its name, with an optional `:index` suffix.
 * @param {RunLog} log
 */
function groupCallsByNode(log) {
  const calls = log.spans.calls.filter(({ request }) => request.type !== "runlog.timer.set");
  return Map.groupBy(calls, ({ tag }) => tag.replace(/:\d+$/, ""));
}

/**
 * @param {Vertex[]} nodes
 * @param {(node: Vertex, index: number) => string[]} getDependencies
 * @returns {Diagram}
 */
function buildDependencyGraph(nodes, getDependencies) {
  const edges = nodes.flatMap((node, index) => {
    const isTaken = !["pending", "not_reached", "replaced"].includes(node.state);
    return getDependencies(node, index).map((from) => ({ from, to: node.id, label: "", isTaken }));
  });
  return { nodes, edges };
}

/**
 * @param {import("./maps.js").NodeMap} map
 * @param {RunLog} log
 * @param {boolean} continuesOnError
 */
function describeMap(map, { outcome }, continuesOnError) {
  const { state, done, failed, cutOff } = summarizeMap(map, outcome, continuesOnError);
  const details = [
    `${formatCount(done)} of ${map.total === undefined ? "?" : formatCount(map.total)}`,
    failed > 0 && `${formatCount(failed)} failed`,
    outcome && cutOff > 0 && `${formatCount(cutOff)} ${getCutOffState(outcome)}`,
  ];
  return { state, detail: details.filter(Boolean).join(", ") };
}

/**
 * @param {any} agent
 * @param {RunLog} log
 */
function buildWorkflowDiagram(agent, log) {
  const byNode = groupCallsByNode(log);
  const decisionsByNode = Map.groupBy(log.decisions, ({ body }) => body.node_id);
  /** @type {Vertex[]} */
  const nodes = agent.nodes.map((/** @type {any} */ node) => {
    const [calls, decisions] = [byNode.get(node.id) ?? [], decisionsByNode.get(node.id) ?? []];
    const events = [...decisions.slice(0, 1), ...getCallEvents(calls.at(-1))];
    const base = { id: node.id, detail: describeCall(node), events };
    if (decisions[0]?.type === "aaa.node.skipped") return { ...base, state: "skipped" };
    if (decisions.some(({ type, body }) => type === "runlog.node.failed" && body.index === null)) {
      return { ...base, state: "failed" };
    }
    const map = log.maps.byNode.get(node.id);
    if (map) return { ...base, ...describeMap(map, log, node.on_error === "continue") };
    return { ...base, state: calls[0]?.state ?? (log.outcome ? "not_reached" : "pending") };
  });
  return buildDependencyGraph(nodes, (_, index) => agent.nodes[index].after ?? []);
}

/** @param {RunLog} log */
function buildPlanDiagram(log) {
  const children = new Map(
    log.spans.calls.filter(({ kind }) => kind === "child").map((call) => [call.tag, call]),
  );
  const plans = log.decisions.filter(({ type }) => type.startsWith("aaa.plan."));
  const steps = plans.flatMap((event) =>
    (event.body.steps ?? []).map((/** @type {any} */ step) => ({ step, event })),
  );
  const nodes = steps.map(({ step, event }) => {
    const child = children.get(step.id);
    const unstartedState =
      event !== plans.at(-1) ? "replaced" : log.outcome ? "not_reached" : "pending";
    const events = child ? getCallEvents(child) : [event];
    return { id: step.id, detail: step.description, state: child?.state ?? unstartedState, events };
  });
  return buildDependencyGraph(nodes, (_, index) => steps[index].step.depends_on ?? []);
}

/**
 * @param {any} agent
 * @param {RunLog} log
 */
function buildRouterDiagram(agent, log) {
  const selection = log.decisions.find(({ type }) => type === "aaa.route.selected");
  const child = log.spans.calls.find(({ kind }) => kind === "child");
  const routes = Object.entries(agent.routes).map(([id, route]) => {
    const isSelected = id === selection?.body.route;
    const state = isSelected
      ? (child?.state ?? "running")
      : selection || log.outcome
        ? "not_reached"
        : "pending";
    return {
      id,
      detail: route.description ?? "",
      state,
      events: isSelected ? getCallEvents(child) : [],
    };
  });
  const state = selection ? "done" : log.outcome ? getCutOffState(log.outcome) : "running";
  const root = {
    id: "",
    label: agent.name,
    detail: "router",
    state,
    events: selection ? [selection] : [],
  };
  return buildDependencyGraph([root, ...routes], (node) => (node === root ? [] : [root.id]));
}

/**
 * @param {any} agent
 * @param {RunLog} log
 * @returns {Diagram}
 */
function buildFsmDiagram(agent, log) {
  const transitions = log.decisions.filter(({ type }) => type === "aaa.fsm.transitioned");
  const transitionsByTarget = Map.groupBy(transitions, ({ body }) => body.to);
  /**
   * @param {string} from
   * @param {string} to
   * @param {string} on
   */
  const createEdge = (from, to, on, label = on.replace(/^aaa\./, "")) => {
    const isTaken =
      transitionsByTarget.get(to)?.some(({ body }) => body.from === from && body.on === on) ??
      false;
    return { from, to, label, isTaken };
  };
  const edges = Object.entries(agent.transitions ?? {}).flatMap(([from, byType]) =>
    Object.entries(byType).flatMap(([on, target]) =>
      [target].flat().map((branch) => createEdge(from, branch.to ?? branch, on)),
    ),
  );
  for (const [from, { to, after_s }] of Object.entries(agent.timeouts ?? {})) {
    edges.push(createEdge(from, to, "aaa.timer.fired", `after ${formatDuration(after_s * 1000)}`));
  }
  const [current, byState] = [transitions.at(-1)?.body.to ?? agent.initial, groupCallsByNode(log)];
  const ids = new Set([
    agent.initial,
    ...edges.flatMap(({ from, to }) => [from, to]),
    ...agent.terminal,
  ]);
  const nodes = [...ids].map((id) => {
    const visits = (transitionsByTarget.get(id)?.length ?? 0) + Number(id === agent.initial);
    const inactiveState = visits > 0 ? "visited" : log.outcome ? "not_reached" : "pending";
    const details = [
      describeCall(agent.on_enter?.[id]),
      agent.terminal.includes(id) && "terminal",
      visits > 1 && formatQuantity(visits, "visit"),
    ];
    return {
      id,
      detail: details.filter(Boolean).join(" · "),
      state: id === current ? (log.outcome?.body.kind ?? "current") : inactiveState,
      events: [
        ...(transitionsByTarget.get(id)?.slice(-1) ?? []),
        ...getCallEvents(byState.get(id)?.at(-1)),
      ],
    };
  });
  return { nodes, edges };
}

/**
 * @param {any} agent The run's agent definition, unless it has been erased.
 * @param {RunLog} log
 * @returns {Diagram | undefined} `undefined` if the algorithm has no graph.
 */
export function buildDiagram(agent, log) {
  // A session has its agent's definition, but only its turns run that.
  if (log.events[0]?.body.algo !== agent?.algorithm) return undefined;
  switch (agent?.algorithm) {
    case "workflow":
      return buildWorkflowDiagram(agent, log);
    case "plan_and_execute":
      return buildPlanDiagram(log);
    case "fsm":
      return buildFsmDiagram(agent, log);
    case "router":
      return buildRouterDiagram(agent, log);
  }
}
