// The view of a profile: a roofline plot, over the steps sorted by time. Steps alike are one.
"use strict";

const PLOT = { width: 520, height: 300, left: 52, right: 14, top: 14, bottom: 42 };

class ProfileView {
  title = "Profile";
  #frame;
  #kernels;
  #groups;
  #chosen;
  #list;

  constructor(frame, kernels) {
    [this.#frame, this.#kernels] = [frame, kernels];
    const { steps, roofline } = frame.data;
    const total = sum(steps.map((step) => step.seconds ?? 0));
    this.#groups = [...groupBy(steps, (step) => step.alike)].map(([first, alike]) => {
      const seconds = sum(alike.map((step) => step.seconds ?? 0));
      const [moved, arithmetic] = [(s) => s.read + s.written, (s) => s.arithmetic].map((of) => sum(alike.map(of)));
      const rates = { intensity: arithmetic / moved, rate: arithmetic / seconds, bandwidth: moved / seconds };
      return { first, step: steps[first], count: alike.length, seconds, share: seconds / total, ...rates };
    }).sort((a, b) => b.seconds - a.seconds);
    [this.#chosen] = this.#groups;
    const plotted = this.#groups.filter(({ intensity, rate }) => [intensity, rate].every((v) => v > 0 && v < Infinity));
    this.#list = withArrowKeys(html("div.rows", this.#groups.map((group) => this.#row(group))), ".row");
    this.element = html("div.profile",
      rooflinePlot(roofline, plotted, (group) => this.#choose(group)),
      html("p.hint", "The roof is a large copy and float32 multiply-adds, timed when the page was made. ",
        "A kernel whose data is in cache can lie above its slope."),
      this.#list);
  }

  show() {
    this.#choose(this.#chosen);
  }

  /** A kernel's time goes to each of its lines. */
  badgeOf(line) {
    const share = sum(this.#groupsAt(line).map((group) => group.share));
    return share > 0 && html("span.count", formatShare(share));
  }

  chooseLine(line) {
    const [slowest] = this.#groupsAt(line);
    if (slowest) this.#choose(slowest, line);
    else this.#frame.source.mark([line]);
  }

  #groupsAt(line) {
    return this.#groups.filter(({ step }) => step.lines.includes(line));
  }

  #row(group) {
    const { step, count, seconds, share, rate, bandwidth } = group;
    const { peak, bandwidth: copy } = this.#frame.data.roofline;
    const bound = rate / peak > bandwidth / copy
      ? `${formatScaled(rate, "op/s")}, ${formatShare(rate / peak)} of the peak`
      : `${formatScaled(bandwidth, "B/s")}, ${formatShare(bandwidth / copy)} of a copy's`;
    group.row = html("button.row", { click: () => this.#choose(group) },
      html(`span.tag.${stepStyle(step)}`, String(step.number ?? "ƒ")),
      html("span.what", html("span.name", operationsOf(step), count > 1 && html("span.times", `×${count}`)),
        html("small", step.kind === "kernel" && seconds ? bound : step.kind)),
      html("span.amount", html("span", formatSeconds(seconds), html("small", formatShare(share))),
        meter(share / this.#groups[0].share)));
    return group.row;
  }

  #choose(group, line) {
    this.#chosen = group;
    setCurrent(this.#list, ".row", group.row);
    reveal(this.#list, group.row);
    for (const each of this.#groups) each.point?.classList.toggle("chosen", each === group);
    group.point?.parentNode.append(group.point); // Over the others.
    this.#frame.source.mark(group.step.lines, line);
    this.#frame.showDetails(this.#kernels.details(group.first));
  }
}

/** Both axes are logarithmic. It gives each group a `point`. */
function rooflinePlot({ peak, bandwidth }, groups, onChoose) {
  const { width, height, left, right, top, bottom } = PLOT;
  const ridge = peak / bandwidth;
  const x = logScale([ridge / 8, ridge * 8, ...groups.map((group) => group.intensity)], left, width - right);
  const y = logScale([peak * 1.3, peak / 10, ...groups.map((group) => group.rate)], height - bottom, top);
  const text = (style, at, ...content) => svg(`text.${style}`, at, content);
  const start = Math.max(x.least, y.least / bandwidth);
  const roof = `M${x(start)},${y(start * bandwidth)} L${x(ridge)},${y(peak)} H${width - right}`;
  const slope = (Math.atan2(y(peak) - y(start * bandwidth), x(ridge) - x(start)) * 180) / Math.PI;
  const middle = Math.sqrt(start * ridge);
  const point = (group) => {
    const radius = 8 + 12 * Math.sqrt(group.share);
    const transform = `translate(${x(group.intensity)},${y(group.rate)})`;
    group.point = svg("g.point", { transform, click: () => onChoose(group) },
      svg("title", `${stepName(group.step)}: ${operationsOf(group.step)}`), svg("circle", { r: radius }),
      svg("text", { dy: "0.35em" }, String(group.step.number)));
    return group.point;
  };
  return svg("svg.roofline", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline plot" },
    x.ticks.map((tick) => [
      svg("path.grid", { d: `M${x(tick)},${top} V${height - bottom}` }),
      text("middle", { x: x(tick), y: height - bottom + 16 }, formatScaled(tick))]),
    y.ticks.map((tick) => [
      svg("path.grid", { d: `M${left},${y(tick)} H${width - right}` }),
      text("end", { x: left - 6, y: y(tick) + 4 }, formatScaled(tick))]),
    svg("path.under", { d: `${roof} V${height - bottom} H${x(start)} Z` }),
    svg("path.roof", { d: roof }),
    text("middle.strong", { x: x(ridge), y: y(peak) - 8 }, `multiply-adds ${formatScaled(peak, "op/s")}`),
    text("middle.strong", { transform: `translate(${x(middle)},${y(middle * bandwidth)}) rotate(${slope})`, y: -7 },
      `copy ${formatScaled(bandwidth, "B/s")}`),
    text("middle", { x: (left + width - right) / 2, y: height - 6 }, "operations a byte"),
    text("middle", { transform: `translate(10,${(top + height - bottom) / 2}) rotate(-90)` }, "operations a second"),
    groups.map(point));
}

/** A function from values to positions, with a tick at each power of ten. */
function logScale(values, from, to) {
  const logs = values.map(Math.log10);
  const [low, high] = [Math.min(...logs) - 0.2, Math.max(...logs) + 0.2];
  const scale = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = range(Math.floor(high) - Math.ceil(low) + 1).map((n) => 10 ** (Math.ceil(low) + n));
  return Object.assign(scale, { ticks, least: 10 ** low });
}
