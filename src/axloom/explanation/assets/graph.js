// A drawn graph: buttons for the nodes, over curves for the edges.
"use strict";

const SMALLEST_FIT = 0.72;

/** For a view's `keys`. `paneOf()` is the pane that it shows. */
function zoomKeys(paneOf) {
  return { "+": () => paneOf().zoom(1.25), "-": () => paneOf().zoom(0.8), 0: () => paneOf().showWhole() };
}

class GraphPane {
  #options;
  #canvas = html("div.canvas");
  #scroller = html("div.scroller", html("div.sizer", this.#canvas));
  #nodes = new Map();
  #labels = new Map();
  #legend = html("div.legend");
  #paths = [];
  #hidden = [];
  #size;
  #fittedTo;
  #scale = 1;
  #selection = {};

  /**
   * `options` has `count`, `folds` and `edges` ({ from, to, label, style }), `describe(node, copies)`,
   * which gives { tag, title, note, style, heat }, the callbacks `onNode` and `onEdge`, and a
   * `legend` of [style, meaning] pairs.
   */
  constructor(options) {
    this.#options = options;
    this.folding = new Folding(options.count, options.folds);
    const tool = (text, label, click) => html("button.tool", { click, title: label, "aria-label": label }, text);
    this.element = html("div.graph", this.#scroller, html("div.tools", this.#legend,
      tool("−", "Zoom out", () => this.zoom(0.8)), tool("+", "Zoom in", () => this.zoom(1.25)),
      tool("⤢", "Show the whole graph", () => this.showWhole())));
    new ResizeObserver(() => {
      if (![0, this.#fittedTo].includes(this.element.offsetWidth)) this.show();
    }).observe(this.element);
    withArrowKeys(this.#canvas, ".node, .fold-toggle");
    this.#scroller.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1 || event.pointerType !== "mouse") return;
      this.#scroller.scrollBy(-event.movementX, -event.movementY);
    });
  }

  /** Once it is in the document. A notebook may load it hidden, when nothing can be measured. */
  show() {
    if (!this.#fittedTo) this.#draw();
    this.#fit();
  }

  showWhole() {
    const { clientWidth, clientHeight } = this.#scroller;
    this.#setScale(Math.min(clientWidth / this.#size.width, clientHeight / this.#size.height, 1));
  }

  reveal(node) {
    reveal(this.#scroller, this.#nodes.get(this.folding.drawnFor(node)));
  }

  zoom(factor) {
    const scroller = this.#scroller;
    const [x, y] = [scroller.clientWidth / 2, scroller.clientHeight / 2];
    const centre = [(scroller.scrollLeft + x) / this.#scale, (scroller.scrollTop + y) / this.#scale];
    this.#setScale(Math.min(Math.max(this.#scale * factor, 0.1), 2));
    scroller.scrollTo(centre[0] * this.#scale - x, centre[1] * this.#scale - y);
  }

  /** Marks a `node` or an `edge` as the current one, and the `related` nodes beside it. */
  select(selection) {
    this.#selection = selection;
    const chosen = this.#mark();
    if (chosen) reveal(this.#scroller, chosen);
  }

  #mark() {
    const { node, edge, related = [] } = this.#selection;
    const drawn = node === undefined ? undefined : this.folding.drawnFor(node);
    const others = new Set(related.map((each) => this.folding.drawnFor(each)));
    const linked = new Set(this.#hidden.filter((pair) => pair.includes(drawn)).flat());
    for (const [number, button] of this.#nodes) {
      button.classList.toggle("linked", linked.has(number) && number !== drawn);
      button.setAttribute("aria-current", number === drawn);
      button.classList.toggle("related", others.has(number));
    }
    for (const [each, button] of this.#labels) button.setAttribute("aria-current", each === edge);
    for (const { path, from, to, edge: each } of this.#paths) {
      path.classList.toggle("touching", each === edge || from === drawn || to === drawn);
    }
    setTabStop(this.#canvas, ".node, .fold-toggle", this.#nodes.get(drawn));
    return this.#nodes.get(drawn) ?? this.#labels.get(edge) ?? this.#nodes.get([...others][0]);
  }

  #draw() {
    const numbers = this.folding.drawnNodes();
    const allEdges = this.folding.drawnEdges(this.#options.edges);
    const hidden = hubEdges(allEdges);
    const edges = allEdges.filter((edge) => !hidden.has(edge));
    this.#hidden = [...hidden].map(({ from, to }) => [from, to]);
    const boxes = this.folding.boxes();
    this.#nodes = new Map(numbers.map((number) => [number, this.#nodeButton(number)]));
    this.#labels = new Map(edges.filter(({ edge }) => edge.label).map(({ edge }) => [edge, this.#labelButton(edge)]));

    refill(this.#canvas, [...this.#nodes.values()], [...this.#labels.values()]);
    const sizeOf = (button) => button && { width: button.offsetWidth + 1, height: button.offsetHeight };
    const nodes = numbers.map((number) => ({ number, ...sizeOf(this.#nodes.get(number)) }));
    const place = () => {
      for (const each of edges) Object.assign(each, { points: null, label: sizeOf(this.#labels.get(each.edge)) });
      this.#size = layOut(nodes, edges, boxes);
    };
    place();
    if (this.#size.width * SMALLEST_FIT > this.#scroller.clientWidth && this.#shortenLabels(edges, nodes)) place();

    this.#paths = edges.map((each) => ({ ...each, path: edgePath(each) }));
    const toggles = new Map(boxes.map((box) => [box.nodes[0], this.#foldToggle(box)]));
    refill(this.#canvas,
      boxes.map((box) => placed(html(`div.fold.${box.fold.isOpen ? "open" : "closed"}`), box)),
      svg("svg.edges", { ...this.#size, "aria-hidden": true }, this.#paths.map(({ path }) => path)),
      edges.map(({ edge, label }) => label && placed(this.#labels.get(edge), label)),
      nodes.map((node) => [toggles.get(node.number), placed(this.#nodes.get(node.number), node)]));
    const legend = [
      ...this.#options.legend,
      edges.some((edge) => edge.isCarried) && ["carried", "to the next layer"],
      hidden.size > 0 && ["linked", "linked to the chosen one, by an edge not drawn"],
    ];
    refill(this.#legend, legend.map((entry) => entry && html("span", html(`i.${entry[0]}`), entry[1])));
    this.#mark();
  }

  /** The label of an edge that passes other nodes takes a column of its own. False if there is none. */
  #shortenLabels(edges, nodes) {
    const passes = (points, { y }) => (y - points[0].y) * (y - points.at(-1).y) < 0;
    const long = edges.filter(({ label, points }) => label && nodes.some((node) => passes(points, node)));
    for (const { edge } of long) Object.assign(this.#labels.get(edge), { textContent: "?", title: edge.label, ariaLabel: edge.label });
    return long.length > 0;
  }

  #nodeButton(number) {
    const { tag, title, note, style, heat } = this.#options.describe(number, this.folding.copiesOf(number));
    const attributes = { click: () => this.#options.onNode(number), title: `${title}\n${note}`, style: { "--heat": heat ?? 0 } };
    return html(`button.node.${style}`, attributes,
      html("span.title", tag && html("span.tag", tag), title), html("span.note", note));
  }

  /** The details of its nodes say the same, so the keyboard need not stop here. */
  #labelButton(edge) {
    return html("button.edge-label", { click: () => this.#options.onEdge(edge), tabindex: -1 }, edge.label);
  }

  #foldToggle({ fold, layer, x, y, width, height }) {
    const click = () => {
      fold.isOpen = !fold.isOpen;
      this.#draw();
      this.#fit();
      const toggle = this.#canvas.querySelector(`.fold-toggle[data-start="${fold.start}"]`);
      toggle.focus({ preventScroll: true });
      reveal(this.#scroller, toggle);
    };
    const style = { left: `${x - width / 2 + 8}px`, top: `${y - height / 2}px` };
    const title = fold.isOpen ? "Fold these layers into one" : `Open these ${fold.times} layers`;
    const attributes = { click, style, title, "aria-expanded": fold.isOpen, "data-start": fold.start };
    return html("button.fold-toggle", attributes, fold.isOpen ? `${layer + 1} of ${fold.times}` : `×${fold.times}`);
  }

  #fit() {
    this.#fittedTo = this.element.offsetWidth;
    const fitting = (this.#scroller.clientWidth - 16) / this.#size.width;
    this.#setScale(Math.min(Math.max(fitting, SMALLEST_FIT), 1));
    this.#scroller.scrollLeft = (this.#scroller.scrollWidth - this.#scroller.clientWidth) / 2;
  }

  #setScale(scale) {
    this.#scale = scale;
    this.#canvas.style.transform = `scale(${scale})`;
    const { width, height } = this.#size;
    Object.assign(this.#canvas.parentElement.style, { width: `${width * scale}px`, height: `${height * scale}px` });
  }
}

function placed(element, { x, y, width, height }) {
  const box = { left: x - width / 2, top: y - height / 2, width, height };
  for (const [name, value] of Object.entries(box)) element.style[name] = `${value}px`;
  return element;
}

/** A curve that cuts each corner of the route, and an arrowhead. */
function edgePath({ points, edge, isCarried }) {
  const at = ({ x, y }) => `${x.toFixed(1)},${y.toFixed(1)}`;
  const halfway = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const corners = points.slice(1, -1).map((point, n) =>
    `L${at(halfway(points[n], point))} Q${at(point)} ${at(halfway(point, points[n + 2]))}`);
  const [before, tip] = points.slice(-2);
  const degrees = (Math.atan2(tip.y - before.y, tip.x - before.x) * 180) / Math.PI;
  return svg(`g.edge.${edge.style ?? ""}.${isCarried ? "carried" : ""}`,
    svg("path.route", { d: `M${at(points[0])} ${corners.join(" ")} L${at(tip)}` }),
    svg("path.head", { d: "M0,0 L-7,-3.5 L-7,3.5 Z", transform: `translate(${at(tip)}) rotate(${degrees})` }));
}
