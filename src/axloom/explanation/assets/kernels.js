// The view of what a call runs: its kernels and fallbacks, and why they are apart.
"use strict";

const MOST_LINKS = 4;

class KernelsView {
  title = "Kernels";
  keys = zoomKeys(() => this.#graph);
  #frame;
  #steps;
  #edges;
  #graph;
  #chosen = 0;
  #chosenLine;

  constructor(frame) {
    const { steps, edges, folds } = frame.data;
    const total = sum(steps.map((step) => step.seconds ?? 0));
    this.#frame = frame;
    this.#steps = steps;
    this.#edges = edges.map((edge) => ({ ...edge, label: edge.reasons[0]?.label, style: edge.isBreak ? "break" : "" }));
    const describe = (number, copies) => {
      const step = steps[number];
      const seconds = sum(copies.map((copy) => steps[copy].seconds ?? 0));
      const plain = step.kind === "kernel" ? `${formatBytes(step.read + step.written)} moved` : step.kind;
      return {
        tag: step.number && String(step.number),
        title: operationsOf(step),
        note: total ? `${formatSeconds(seconds)} · ${formatShare(seconds / total)}` : plain,
        style: stepStyle(step),
        heat: total && seconds / total,
      };
    };
    this.#graph = new GraphPane({
      count: steps.length, folds, edges: this.#edges, describe,
      legend: [total > 0 && ["heat", "share of the time"]],
      onNode: (number) => this.choose(number),
      onEdge: (edge) => this.#chooseEdge(edge),
    });
    this.element = this.#graph.element;
  }

  show() {
    this.#graph.show();
    this.choose(this.#chosen);
  }

  /** From any view. */
  open(number) {
    this.#chosen = number;
    this.#frame.open(this);
  }

  badgeOf(line) {
    const folding = this.#graph.folding;
    const steps = this.#stepsAt(line).filter((n) => folding.firstLike(n) === n).map((n) => this.#steps[n]);
    const tags = steps.slice(0, 2).map((step) => html(`span.tag.${stepStyle(step)}`, String(step.number ?? "ƒ")));
    return steps.length > 2 ? [tags[0], html("span.count", `+${steps.length - 1}`)] : tags;
  }

  /** Again on the same line, it goes on to that line's next kernel. */
  chooseLine(line) {
    const related = [...new Set(this.#stepsAt(line).map((n) => this.#graph.folding.drawnFor(n)))];
    const again = line === this.#chosenLine;
    if (related.length) {
      const next = again ? (related.indexOf(this.#chosen) + 1) % related.length : 0;
      this.choose(related[next], line, related);
    } else {
      this.#graph.select({});
      this.#frame.source.mark([line]);
      this.#frame.showDetails(html("p.empty", "No kernel is left for this line."));
    }
  }

  choose(number, line, related = []) {
    [this.#chosen, this.#chosenLine] = [number, line];
    this.#graph.select({ node: number, related });
    this.#frame.source.mark(this.#steps[number].lines, line);
    this.#frame.showDetails(this.details(number));
  }

  details(number) {
    const step = this.#steps[number];
    const alike = this.#steps.filter((other) => other.alike === step.alike);
    const timing = step.seconds && ["Time", formatSeconds(step.seconds)];
    const repeats = alike.length > 1 && (step.seconds
      ? [`Time of all ${alike.length}`, formatSeconds(sum(alike.map((other) => other.seconds ?? 0)))]
      : ["Occurs", `${alike.length} times`]);
    const heading = detailsHeading(stepName(step), breakable(operationsOf(step)));
    if (step.kind !== "kernel") {
      return [heading, facts([timing, repeats]), section("Left to the framework",
        html("div.card", html("p", sentence(step.reason)), step.lines.map((line) => this.#frame.source.quoted(line))))];
    }
    const { launch, seconds } = step;
    return [
      heading,
      facts([
        ["Reads", formatBytes(step.read)], ["Writes", formatBytes(step.written)],
        ["Arithmetic", formatScaled(step.arithmetic, "op")],
        launch ? ["Launch", `${launch.blocks} × ${launch.threads}`] : step.scratch && ["Scratch a thread", formatBytes(step.scratch)],
        launch?.sharedBytes && ["Shared", formatBytes(launch.sharedBytes)],
        timing,
        seconds && ["Bandwidth", formatScaled((step.read + step.written) / seconds, "B/s")],
        seconds && ["Rate", formatScaled(step.arithmetic / seconds, "op/s")],
        repeats,
      ]),
      this.#boundaries(number),
      kernelCode(this.#frame.data, step),
    ];
  }

  #stepsAt(line) {
    return range(this.#steps.length).filter((n) => this.#steps[n].lines.includes(line));
  }

  /** A card for each reason: a mask that every layer reads has one, not twelve. */
  #boundaries(number) {
    const own = this.#edges.filter((edge) => edge.from === number || edge.to === number)
      .flatMap(({ from, to, reasons }) => reasons.map(({ text }) => ({ text, other: from === number ? to : from })));
    const cards = [...groupBy(own, (each) => each.text)].map(([text, same]) => {
      const others = [...new Set(same.map((each) => each.other))].sort((a, b) => a - b);
      const from = this.#links("From", others.filter((other) => other < number));
      const to = this.#links(from ? "; to" : "To", others.filter((other) => other > number));
      return html("div.card", html("div.card-title", from, to), html("p", sentence(text)));
    });
    return cards.length > 0 && section("Why it did not fuse", cards);
  }

  #chooseEdge(edge) {
    const source = this.#frame.source;
    this.#graph.select({ edge, related: [edge.from, edge.to] });
    source.mark(edge.reasons.flatMap((reason) => reason.lines));
    const reason = ({ text, lines }) => html("div.card", html("p", sentence(text)), lines.map((n) => source.quoted(n)));
    const value = ({ type, bytes }) => html("tr", html("td", html("code", type)), html("td.number", formatBytes(bytes)));
    this.#frame.showDetails(
      detailsHeading("Boundary", [this.#link(edge.from), " → ", this.#link(edge.to)]),
      section("Why they did not fuse", edge.reasons.map(reason)),
      edge.values.length > 0 && section("Through memory", html("table", html("tbody", edge.values.map(value)))));
  }

  #links(heading, numbers) {
    const links = numbers.slice(0, MOST_LINKS).map((number, n) => [n ? ", " : " ", this.#link(number)]);
    const more = numbers.length - links.length;
    return links.length > 0 && [heading, links, more > 0 && ` and ${more} more`];
  }

  #link(number) {
    const step = this.#steps[number];
    return html("button.link", { click: () => this.open(number), title: operationsOf(step) }, stepName(step).toLowerCase());
  }
}

function stepName(step) {
  return step.kind === "kernel" ? `Kernel ${step.number}` : capitalised(step.kind);
}

function stepStyle(step) {
  return { kernel: "kernel", fallback: "fallback", "library call": "library" }[step.kind];
}
