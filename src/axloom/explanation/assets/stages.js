// The view of fusion at work: the graph of patterns after each stage, and what each refused.
"use strict";

class StagesView {
  title = "Stages";
  keys = {
    "[": () => this.#go(this.#at - 1),
    "]": () => this.#go(this.#at + 1),
    ...zoomKeys(() => this.#stage.pane),
  };
  #frame;
  #kernels;
  #stages;
  #at = 0;
  /** The line that was last chosen, which is followed from stage to stage. */
  #line;
  #stepper = html("div.stepper", { role: "group", "aria-label": "Stages" });
  #caption = html("div.caption", { "aria-live": "polite" });
  #holder = html("div.holder");

  constructor(frame, kernels) {
    [this.#frame, this.#kernels] = [frame, kernels];
    const graphs = frame.data.graphs;
    const change = (event) => {
      this.#load(graphs[event.target.selectedIndex]);
      this.show();
    };
    const options = graphs.map((_, n) => html("option", `Graph ${n + 1}`));
    const tool = (text, label, key) => html("button.tool", { click: this.keys[key], title: label, "aria-label": label }, text);
    this.element = html("div.stages",
      html("div.toolbar",
        graphs.length > 1 && html("select", { change, "aria-label": "Graph" }, options),
        tool("‹", "Previous stage", "["), this.#stepper, tool("›", "Next stage", "]")),
      this.#caption, this.#holder);
    withArrowKeys(this.#stepper, "button");
    this.#load(graphs[0]);
  }

  show() {
    this.#go(this.#at);
  }

  badgeOf(line) {
    const folding = new Folding(this.#stage.nodes.length, this.#stage.folds);
    const count = new Set(this.#nodesAt(line).map((node) => folding.firstLike(node))).size;
    return count > 0 && html("span.count", { title: counted(count, "pattern") }, "•".repeat(Math.min(count, 4)));
  }

  chooseLine(line) {
    const related = this.#nodesAt(this.#line = line);
    if (related.length) this.#choose(related[0], line, related);
    else this.#frame.source.mark([line]);
  }

  get #stage() {
    return this.#stages[this.#at];
  }

  #patternAt(node) {
    return this.#frame.data.patterns[this.#stage.nodes[node]];
  }

  #nodesAt(line) {
    return range(this.#stage.nodes.length).filter((node) => this.#patternAt(node).lines.includes(line));
  }

  #load({ stages }) {
    this.#stages = [];
    for (const stage of stages) {
      const before = this.#stages.at(-1);
      const { nodes, edges, folds } = stage.graph ?? before;
      const refused = stage.steps ? this.#boundaries(nodes, edges, stage.steps) : stage.refused;
      this.#stages.push({ ...stage, nodes, edges, folds, refused, before });
    }
    const most = Math.max(...this.#stages.map((stage) => stage.nodes.length));
    refill(this.#stepper, this.#stages.map((stage, n) => {
      const title = `${stage.name}: ${counted(stage.nodes.length, "pattern")}`;
      const attributes = { click: () => this.#go(n), title, "aria-label": title, style: { "--share": stage.nodes.length / most } };
      return html(`button.${styleOf(stage)}`, attributes);
    }));
    this.#at = 0;
  }

  /** The last stage refuses nothing itself, so it shows the reasons that stand in the end. */
  #boundaries(nodes, edges, steps) {
    const { edges: between, patterns } = this.#frame.data;
    const reasons = new Map(between.map(({ from, to, reasons }) => [String([from, to]), reasons]));
    return edges.flatMap(([from, to]) => {
      const all = reasons.get(String([steps[from], steps[to]])) ?? [];
      const lines = [from, to].flatMap((node) => patterns[nodes[node]].lines);
      const reason = all.find((each) => each.lines.every((line) => lines.includes(line))) ?? all[0];
      return reason ? [{ from, to, label: reason.label, text: reason.text }] : [];
    });
  }

  #go(at) {
    if (!this.#stages[at]) return;
    this.#at = at;
    const stage = this.#stage;
    const hadFocus = this.#holder.contains(document.activeElement) || this.#stepper.contains(document.activeElement);
    setCurrent(this.#stepper, "button", this.#stepper.children[at]);
    if (hadFocus) this.#stepper.children[at].focus();
    refill(this.#caption, html("b", `${at + 1}. ${stage.name}`), html("span", outcomeOf(stage)));
    stage.pane ??= this.#pane(stage);
    refill(this.#holder, stage.pane.element);
    stage.pane.show();
    stage.pane.select({ related: this.#nodesAt(this.#line) });
    const news = madeBy(stage)[0] ?? stage.refused[0]?.from;
    if (this.#line === undefined && news !== undefined) stage.pane.reveal(news);
    this.#frame.source.setBadges((line) => this.badgeOf(line));
    this.#frame.source.mark(this.#line === undefined ? [] : [this.#line]);
    this.#frame.showDetails(
      detailsHeading(`Stage ${at + 1} of ${this.#stages.length}`, stage.name),
      html("p", stage.purpose), this.#made(), this.#refusals(stage.refused), this.#overview());
  }

  /** The stepper does the same, so the keyboard need not stop here. */
  #overview() {
    return section("Every stage", this.#stages.map((stage, n) => html(`button.row.stage.${styleOf(stage)}`,
      { click: () => this.#go(n), tabindex: -1, "aria-current": n === this.#at },
      html("span", `${n + 1}. ${stage.name}`), html("small", outcomeOf(stage)))));
  }

  #pane(stage) {
    const refused = new Map(stage.refused.map((refusal) => [String([refusal.from, refusal.to]), refusal]));
    const edges = stage.edges.map(([from, to]) => refused.get(String([from, to])) ?? { from, to });
    const made = new Set(madeBy(stage));
    const describe = (node) => {
      const pattern = this.#patternAt(node);
      const kernel = this.#frame.data.steps[stage.steps?.[node]]?.number;
      return {
        tag: kernel && String(kernel),
        title: operationsOf(pattern),
        note: [pattern.kind, pattern.work.join(" ")].filter(Boolean).join(" · "),
        style: made.has(node) ? "pattern.made" : "pattern",
      };
    };
    return new GraphPane({
      count: stage.nodes.length, folds: stage.folds, edges, describe,
      legend: [made.size > 0 && ["made", "made by this stage"]],
      onNode: (node) => this.#choose(node),
      onEdge: (refusal) => this.#chooseRefusal(refusal),
    });
  }

  #made() {
    const alike = [...groupBy(madeBy(this.#stage), (node) => this.#stage.nodes[node]).values()];
    const card = (nodes) => html("div.card.made", html("div.card-title",
      this.#link(nodes[0]), timesOf(nodes), html("span.aside", this.#patternAt(nodes[0]).kind)),
      this.#patternAt(nodes[0]).lines.slice(-1).map((line) => this.#frame.source.quoted(line)));
    return alike.length > 0 && section("Made", alike.map(card));
  }

  /** One card for all that would read the same. */
  #refusals(refused) {
    const name = (node) => operationsOf(this.#patternAt(node));
    const alike = [...groupBy(refused, ({ from, to, text }) => `${name(from)} → ${name(to)}: ${text}`).values()];
    const card = (same) => html("div.card",
      html("div.card-title", this.#link(same[0].from), " → ", this.#link(same[0].to), timesOf(same)),
      html("p", sentence(same[0].text)));
    return alike.length > 0 && section("Refused", alike.map(card));
  }

  #choose(node, line, related = []) {
    const [stage, pattern] = [this.#stage, this.#patternAt(node)];
    const step = stage.steps?.[node] ?? null;
    const click = () => this.#kernels.open(step);
    stage.pane.select({ node, related });
    this.#frame.source.mark(pattern.lines, line);
    this.#frame.showDetails(
      detailsHeading(`After ${stage.name}`, breakable(operationsOf(pattern))),
      facts([
        ["Kind", pattern.kind], ["Operations", String(pattern.members)],
        ["Shared loops", pattern.loops.join(" × ") || "none"], pattern.result && ["Result", pattern.result],
        step !== null && ["Runs in", html("button.link", { click }, stepName(this.#frame.data.steps[step]).toLowerCase())],
      ]),
      this.#refusals(stage.refused.filter(({ from, to }) => from === node || to === node)),
      section("Definition", codeBlock(pattern.definitions, "loops", "Definition")));
  }

  #chooseRefusal(refusal) {
    const related = [refusal.from, refusal.to];
    this.#stage.pane.select({ edge: refusal, related });
    this.#frame.source.mark(related.flatMap((node) => this.#patternAt(node).lines));
    this.#frame.showDetails(detailsHeading(`In ${this.#stage.name}`, refusal.label), this.#refusals([refusal]));
  }

  #link(node) {
    return html("button.link", { click: () => this.#choose(node) }, breakable(operationsOf(this.#patternAt(node))));
  }
}

/** The nodes whose pattern the stage before did not have. */
function madeBy({ nodes, before }) {
  const old = new Set((before ?? { nodes }).nodes);
  return range(nodes.length).filter((node) => !old.has(nodes[node]));
}

function styleOf({ graph, steps }) {
  return graph || steps ? "busy" : "idle";
}

function outcomeOf({ nodes, before, graph, steps, refused }) {
  const patterns = counted(nodes.length, "pattern");
  if (steps) return `${patterns} in ${counted(new Set(steps).size, "step")}`;
  const change = before && before.nodes.length !== nodes.length ? `${before.nodes.length} → ` : "";
  const rewritten = change ? 0 : madeBy({ nodes, before }).length;
  return [change + patterns, rewritten && `${rewritten} changed`, graph ? "" : "no change",
    refused.length && `${refused.length} refused`].filter(Boolean).join(" · ");
}

function timesOf(items) {
  return items.length > 1 && html("span.times", `×${items.length}`);
}
