// Places a directed graph in layers, from top to bottom.
//
// Nodes take the even layers. An edge has a waypoint in each layer that it crosses, which routes it
// around nodes and reserves space for its label.

export const NODE = { width: 176, height: 52 };
/** The distance between layers, without and with edge labels. */
const [LAYER_SPACING, LABELED_LAYER_SPACING] = [52, 70];
const GAP = 20;
const CHARACTER_WIDTH = 6.2;
const SWEEP_COUNT = 4;
/** Beyond this many waypoints, long edges are drawn straight. */
const MAX_WAYPOINTS = 10_000;

/** @typedef {{layer: number, width: number, x: number, y: number, above: Point[], below: Point[]}} Point */
/** @typedef {{from: string, to: string, label: string}} Link */

/**
 * Orders the nodes so that only the edges which close a cycle lead backwards.
 * @param {string[]} ids
 * @param {Link[]} links
 */
function sortTopologically(ids, links) {
  const outgoingLinks = Map.groupBy(links, ({ from }) => from);
  const [visited, postorder] = [new Set(), /** @type {string[]} */ ([])];
  /** @param {string} id */
  const visit = (id) => {
    if (visited.has(id)) return;
    visited.add(id);
    for (const { to } of outgoingLinks.get(id) ?? []) visit(to);
    postorder.push(id);
  };
  ids.forEach(visit);
  return new Map(postorder.reverse().map((id, index) => [id, index]));
}

/**
 * Moves each point of a layer towards its neighbours, without overlap.
 * @param {Point[]} layer
 * @param {"above" | "below"} side
 */
function alignLayer(layer, side) {
  const calculateMean = (/** @type {number[]} */ xs) =>
    xs.reduce((sum, x) => sum + x, 0) / xs.length;
  for (const point of layer)
    if (point[side].length > 0) point.x = calculateMean(point[side].map(({ x }) => x));
  layer.sort((a, b) => a.x - b.x);
  const targetCenter = calculateMean(layer.map(({ x }) => x));
  let minLeft = -Infinity;
  for (const point of layer) {
    point.x = Math.max(point.x, minLeft + point.width / 2);
    minLeft = point.x + point.width / 2 + GAP;
  }
  const offset = calculateMean(layer.map(({ x }) => x)) - targetCenter;
  for (const point of layer) point.x -= offset;
}

/**
 * @param {string[]} ids
 * @param {Link[]} links Between those ids.
 * @returns The centre of each node and the points of each edge, in the order given.
 */
export function calculateLayout(ids, links) {
  /** @type {Point[]} */
  const points = [];
  /**
   * @param {number} layer
   * @param {number} width
   */
  const addPoint = (layer, width) =>
    points[points.push({ layer, width, x: 0, y: 0, above: [], below: [] }) - 1];
  const order = sortTopologically(ids, links);
  const rank = (/** @type {string} */ id) => order.get(id) ?? 0;
  const nodes = ids.map(() => addPoint(0, NODE.width));
  const byId = new Map(ids.map((id, index) => [id, nodes[index]]));
  const orientedLinks = links.map(({ from, to, label }) => {
    const isBack = rank(from) > rank(to);
    const [top, bottom] = (isBack ? [to, from] : [from, to]).map((id) => byId.get(id) ?? nodes[0]);
    return { top, bottom, isBack, label, rank: Math.min(rank(from), rank(to)) };
  });
  for (const { top, bottom } of orientedLinks.toSorted((a, b) => a.rank - b.rank)) {
    if (top !== bottom) bottom.layer = Math.max(bottom.layer, top.layer + 2);
  }

  const edges = orientedLinks.map(({ top, bottom, isBack, label }) => {
    const path = [top, addPoint(top.layer + 1, label.length * CHARACTER_WIDTH)];
    for (
      let layer = top.layer + 2;
      layer < bottom.layer && points.length < MAX_WAYPOINTS;
      layer++
    ) {
      path.push(addPoint(layer, 0));
    }
    path.push(bottom);
    for (let n = 1; n < path.length - Number(top === bottom); n++) {
      path[n].above.push(path[n - 1]);
      path[n - 1].below.push(path[n]);
    }
    return { path, isBack };
  });

  const layers = [...Map.groupBy(points, ({ layer }) => layer).values()];
  layers.sort((a, b) => a[0].layer - b[0].layer);
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) {
    for (const layer of layers) alignLayer(layer, "above");
    for (const layer of layers.toReversed()) alignLayer(layer, "below");
  }
  for (const layer of layers) alignLayer(layer, "above");

  const left = points.reduce((minimum, { x, width }) => Math.min(minimum, x - width / 2), Infinity);
  const step = links.some(({ label }) => label) ? LABELED_LAYER_SPACING : LAYER_SPACING;
  let [width, height] = [0, 0];
  for (const point of points) {
    point.x += GAP - left;
    point.y = GAP + NODE.height / 2 + point.layer * step;
    width = Math.max(width, point.x + point.width / 2 + GAP);
    height = Math.max(height, point.y + NODE.height / 2 + GAP);
  }
  return { nodes, edges, width, height };
}
