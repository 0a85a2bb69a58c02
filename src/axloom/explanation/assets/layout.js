// Where the nodes and edges of a graph go, with its layers folded. dagre does the placing.
//
// Nodes are numbered in dependency order. A fold [start, period, times] is a stretch of them
// that repeats. While it is closed, its first layer stands for all.
"use strict";

/** dagre's time grows faster than the graph, so a larger one is placed a band at a time. */
const BAND_NODES = 150;
/** A node with more edges than this, in or out, would draw a curtain over the rest. */
const HUB_EDGES = 6;
const BAND_GAP = 48;
const FOLD_PADDING = 14;
const MARGIN = 28;

class Folding {
  constructor(count, folds) {
    this.count = count;
    this.folds = folds.map(([start, period, times]) => ({ start, period, times, isOpen: false }));
  }

  foldOf(node) {
    return this.folds.find((f) => f.start <= node && node < f.start + f.period * f.times);
  }

  /** Its like in the first layer. */
  firstLike(node) {
    const fold = this.foldOf(node);
    return fold ? fold.start + ((node - fold.start) % fold.period) : node;
  }

  drawnFor(node) {
    return this.foldOf(node)?.isOpen ? node : this.firstLike(node);
  }

  /** The nodes that a drawn one stands for. */
  copiesOf(node) {
    const fold = this.foldOf(node);
    if (!fold || fold.isOpen) return [node];
    return range(fold.times).map((layer) => this.firstLike(node) + layer * fold.period);
  }

  drawnNodes() {
    return range(this.count).filter((node) => this.drawnFor(node) === node);
  }

  /** A box for each closed fold, and for each layer of an open one. */
  boxes() {
    return this.folds.flatMap((fold) => range(fold.isOpen ? fold.times : 1).map((layer) => (
      { fold, layer, nodes: range(fold.period).map((n) => fold.start + layer * fold.period + n) })));
  }

  /** The first of `edges` for each pair of drawn nodes. One to a later layer points back. */
  drawnEdges(edges) {
    const drawn = new Map();
    for (const edge of edges) {
      const [from, to] = [this.drawnFor(edge.from), this.drawnFor(edge.to)];
      const fold = this.foldOf(from);
      const isCarried = Boolean(fold) && fold === this.foldOf(to) && edge.to - to !== edge.from - from;
      const key = String([from, to, isCarried]);
      if (!drawn.has(key)) drawn.set(key, { edge, from, to, isCarried });
    }
    return [...drawn.values()];
  }
}

/** The edges of hubs, but for those that join a node to its nearest producer or reader. */
function hubEdges(edges) {
  const forward = edges.filter((edge) => !edge.isCarried).sort((a, b) => a.to - a.from - (b.to - b.from));
  const [leaving, entering] = ["from", "to"].map((end) => groupBy(forward, (edge) => edge[end]));
  return new Set(forward.filter((edge) => {
    const ends = [leaving.get(edge.from), entering.get(edge.to)];
    return ends.some((all) => all.length > HUB_EDGES) && ends.every((all) => all[0] !== edge);
  }));
}

/**
 * Gives `x` and `y`, at their centres, to the nodes, the boxes and the edges' labels, a size to
 * each box and `points` to each edge. Nodes and labels come with their sizes.
 */
function layOut(nodes, edges, boxes) {
  const bands = inBands(nodes, boxes).map((band) => placeBand(band, edges, boxes));
  const width = bands.reduce((widest, band) => Math.max(widest, band.width), 0);
  let top = 0;
  for (const band of bands) {
    for (const point of band.points) {
      point.x += (width - band.width) / 2;
      point.y += top;
    }
    top += band.height + BAND_GAP - 2 * MARGIN;
  }
  const byNumber = new Map(nodes.map((node) => [node.number, node]));
  for (const edge of edges.filter((each) => !each.points)) {
    routeDirectly(edge, byNumber.get(edge.from), byNumber.get(edge.to));
  }
  return { width, height: top - BAND_GAP + 2 * MARGIN };
}

function inBands(nodes, boxes) {
  const inside = new Set(boxes.flatMap((box) => box.nodes.slice(1)));
  const bands = [];
  for (const node of nodes) {
    if (!bands.length || (bands.at(-1).length >= BAND_NODES && !inside.has(node.number))) bands.push([]);
    bands.at(-1).push(node);
  }
  return bands;
}

function placeBand(nodes, allEdges, allBoxes) {
  const graph = new dagre.graphlib.Graph({ compound: true, multigraph: true });
  graph.setGraph({ nodesep: 20, edgesep: 14, ranksep: 26, marginx: MARGIN, marginy: MARGIN });
  for (const { number, width, height } of nodes) graph.setNode(String(number), { width, height });
  const has = (number) => graph.hasNode(String(number));
  const boxes = allBoxes.filter((box) => has(box.nodes[0]));
  boxes.forEach((box, n) => {
    graph.setNode(`box${n}`, {});
    for (const number of box.nodes) graph.setParent(String(number), `box${n}`);
  });
  const edges = allEdges.filter(({ from, to }) => has(from) && has(to) && from !== to);
  const ends = ({ from, to }, n) => (
    { v: String(Math.min(from, to)), w: String(Math.max(from, to)), name: String(n) });
  edges.forEach((edge, n) => {
    const weight = edge.isCarried ? 1 : 4;
    graph.setEdge(ends(edge, n), { ...edge.label, labelpos: "c", weight });
  });
  keepInOrder(graph, nodes, edges);
  dagre.layout(graph);

  for (const node of nodes) Object.assign(node, centreOf(graph.node(String(node.number))));
  boxes.forEach((box, n) => {
    const { x, y, width, height } = graph.node(`box${n}`);
    Object.assign(box, { x, y, width: width - FOLD_PADDING, height });
  });
  edges.forEach((edge, n) => {
    const placed = graph.edge(ends(edge, n));
    edge.points = placed.points.map(centreOf);
    if (edge.from > edge.to) edge.points.reverse();
    if (edge.label) Object.assign(edge.label, centreOf(placed));
  });
  const points = [...nodes, ...boxes, ...edges.flatMap((edge) => [...edge.points, edge.label ?? []].flat())];
  return { ...graph.graph(), points };
}

/** Nodes with no edge would otherwise make one endless row. */
function keepInOrder(graph, nodes, edges) {
  const linked = new Set(edges.flatMap((edge) => [edge.from, edge.to]));
  const lone = nodes.map((node) => node.number).filter((number) => !linked.has(number));
  lone.slice(1).forEach((number, n) => graph.setEdge(String(lone[n]), String(number), {}));
}

function centreOf({ x, y }) {
  return { x, y };
}

/** For an edge between two bands, or from a node to itself. */
function routeDirectly(edge, from, to) {
  const [top, bottom] = [to.y - to.height / 2, from.y + from.height / 2];
  if (from === to) {
    const [side, out] = [from.x + from.width / 2, 22];
    edge.points = [[0, 12], [out, 12], [out, -12], [0, -12]].map(([x, y]) => ({ x: side + x, y: from.y + y }));
  } else {
    const middle = (top + bottom) / 2;
    edge.points = [{ x: from.x, y: bottom }, { x: from.x, y: middle }, { x: to.x, y: middle }, { x: to.x, y: top }];
  }
  edge.label = null;
}
