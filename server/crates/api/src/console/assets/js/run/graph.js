// Draws a run's diagram.

import { toSentenceCase } from "../format.js";
import { h, reconcileChildren, svg } from "../ui/dom.js";
import { createEmptyState } from "../ui/notices.js";
import { createStatusBadge, getTone } from "../ui/widgets.js";
import { buildDiagram } from "./diagram.js";
import { calculateLayout, NODE } from "./layout.js";

/** @import { Diagram, Edge, Vertex } from "./diagram.js" */
/** @typedef {ReturnType<typeof calculateLayout>} Layout */

const ARROWHEAD_SIZE = 6;

/**
 * Where an edge meets a node. Edges that share a node meet it side by side.
 * @param {{x: number, y: number}} node
 * @param {{x: number, y: number}} target
 */
function getPortPosition(node, target) {
  const offsetX = Math.max(-NODE.width / 3, Math.min(NODE.width / 3, (target.x - node.x) / 3));
  return { x: node.x + offsetX, y: node.y + (Math.sign(target.y - node.y) * NODE.height) / 2 };
}

/**
 * The points that an edge passes, from top to bottom. It runs straight past a layer of nodes.
 * @param {Layout["edges"][number]["path"]} path
 * @param {boolean} hasLabel
 */
function buildEdgePoints(path, hasLabel) {
  const [top, bottom] = [path[0], path[path.length - 1]];
  const waypoints = path.slice(1, -1).flatMap(({ x, y, layer }, index) => {
    const halfHeight = layer % 2 === 0 ? NODE.height / 2 : hasLabel && index === 0 ? 6 : 0;
    return halfHeight > 0
      ? [
          { x, y: y - halfHeight },
          { x, y: y + halfHeight },
        ]
      : [];
  });
  return [
    getPortPosition(top, waypoints[0] ?? bottom),
    ...waypoints,
    getPortPosition(bottom, waypoints.at(-1) ?? top),
  ];
}

/**
 * @param {Edge} edge
 * @param {Layout["edges"][number]} edgeLayout
 */
function drawEdge({ label }, { path, isBack }) {
  const [top, middle] = path;
  const isLoop = top === path.at(-1);
  const start = getPortPosition(top, middle);
  const points = isLoop
    ? [-10, 10].map((dx) => ({ ...start, x: start.x + dx }))
    : buildEdgePoints(path, label !== "");
  if (isBack) points.reverse();
  const [endPoint, arrowOffset] = [
    points[points.length - 1],
    isBack || isLoop ? ARROWHEAD_SIZE : -ARROWHEAD_SIZE,
  ];
  const curves = points.slice(1).map(({ x, y }, n) => {
    const controlY = isLoop ? middle.y : (points[n].y + y) / 2;
    return `C${points[n].x} ${controlY} ${x} ${controlY} ${x} ${n === points.length - 2 ? y + arrowOffset : y}`;
  });
  return svg(
    "g.edge",
    svg("path", { d: `M${points[0].x} ${points[0].y}${curves.join("")}` }),
    svg("path.arrowhead", { d: `M${endPoint.x} ${endPoint.y}l-3.5 ${arrowOffset}h7z` }),
    label && svg("text", { x: middle.x, y: middle.y }, label),
  );
}

/**
 * @param {import("./items.js").RunContext} context
 * @param {import("./log.js").RunLog} log
 * @param {any} agent
 */
export function createGraphView(context, log, agent) {
  const [edgeLayer, nodeLayer] = [svg("svg", { "aria-hidden": "true" }), h("div")];
  const canvas = h("div.canvas", edgeLayer, nodeLayer);
  const emptyState =
    agent?.algorithm === "plan_and_execute"
      ? createEmptyState(
          "graph",
          "No plan yet",
          "Its steps are drawn here once the planner has answered.",
        )
      : createEmptyState(
          "graph",
          "This run has no graph",
          "Plans, workflows, state machines and routers are drawn here. The waterfall shows this run’s steps.",
        );
  /** @type {{shape: string, layout: Layout, diagram: Diagram} | undefined} */
  let rendered;

  /**
   * @param {Vertex} node
   * @param {number} index
   */
  function drawNode({ id, label = id, detail, state }, index) {
    const { x = 0, y = 0 } = rendered?.layout.nodes[index] ?? {};
    const onclick = () => {
      const events = rendered?.diagram.nodes[index].events ?? [];
      if (log.maps.byNode.has(id)) context.showMapItems(id);
      else if (events.length > 0) context.inspect(label, events);
    };
    const position = { "--x": `${x - NODE.width / 2}px`, "--y": `${y - NODE.height / 2}px` };
    return h(
      "button.node",
      {
        ...position,
        onclick,
        "data-id": id,
        "data-row": true,
        "data-state": state,
        "data-tone": getTone(state),
      },
      { title: `${label}: ${toSentenceCase(state)}\n${detail}` },
      h("strong", label),
      createStatusBadge(state),
      h("span.muted", detail),
    );
  }

  function update() {
    const diagram = log.isLoaded ? buildDiagram(agent, log) : undefined;
    canvas.hidden = !diagram?.nodes.length;
    emptyState.hidden = !canvas.hidden || !log.isLoaded;
    if (!diagram?.nodes.length) return;
    const ids = diagram.nodes.map(({ id }) => id);
    const shape = JSON.stringify([ids, diagram.edges.length]);
    const layout =
      rendered?.shape === shape ? rendered.layout : calculateLayout(ids, diagram.edges);
    const isNew = layout !== rendered?.layout;
    rendered = { shape, layout, diagram };
    const sizes = {
      width: layout.width,
      height: layout.height,
      "node-width": NODE.width,
      "node-height": NODE.height,
    };
    for (const [name, size] of Object.entries(sizes))
      canvas.style.setProperty(`--${name}`, `${size}px`);
    if (isNew) {
      edgeLayer.replaceChildren();
      diagram.edges.forEach((edge, index) => edgeLayer.append(drawEdge(edge, layout.edges[index])));
    }
    diagram.edges.forEach(({ isTaken }, index) =>
      edgeLayer.children[index].toggleAttribute("data-taken", isTaken),
    );
    reconcileChildren(nodeLayer, diagram.nodes.map(drawNode));
  }
  return { element: h("div.view.graph", canvas, emptyState), update };
}
