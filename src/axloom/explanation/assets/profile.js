// The view of a profile: a roofline plot, over the steps sorted by time. Steps alike are one.
"use strict";

const PLOT = { width: 520, height: 300, left: 64, right: 14, top: 14, bottom: 42 };
const LABEL_RADIUS = 9;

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
      html("p.hint", "Larger dots take more time. The roof is a large copy and float32 multiply-adds, ",
        "so data in cache can lie above it."),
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
      : `${formatScaled(bandwidth, "B/s")}, ${formatShare(bandwidth / copy)} of a copy's speed`;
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
  const dots = groups.map((group) => ({ x: x(group.intensity), y: y(group.rate), radius: 3.5 + 7 * Math.sqrt(group.share) }));
  const onRoof = range(width - left).map((n) => left + n).map((at) => (
    { x: at, y: y(peak) + Math.min(at - x(ridge), 0) * Math.tan((slope * Math.PI) / 180), radius: 0 }));
  const taken = [...dots, ...onRoof];
  const point = (group, n) => {
    const dot = dots[n];
    const label = freePlaceNear(dot, taken);
    if (label) taken.push(label);
    group.point = svg("g.point", { click: () => onChoose(group) },
      svg("title", `${stepName(group.step)}: ${operationsOf(group.step)}`),
      label && svg("path", { d: leader(dot, label) }),
      svg("circle", { cx: dot.x, cy: dot.y, r: dot.radius }),
      label && svg("text", { x: label.x, y: label.y, dy: "0.35em" }, String(group.step.number)));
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

/** For a dot's label, clear of the discs that are `taken`. Matmuls crowd under the roof. */
function freePlaceNear(dot, taken) {
  const places = [2, 14, 26].flatMap((gap) => [90, 135, 45, 180, 0, 112, 68, 225, 315, 270].map((degrees) => {
    const [distance, angle] = [dot.radius + LABEL_RADIUS + gap, (degrees * Math.PI) / 180];
    return { x: dot.x + distance * Math.cos(angle), y: dot.y + distance * Math.sin(angle), radius: LABEL_RADIUS };
  }));
  return places.find(({ x, y, radius }) => PLOT.left < x - radius && x + radius < PLOT.width
    && PLOT.top < y && y + radius < PLOT.height - PLOT.bottom
    && taken.every((other) => Math.hypot(x - other.x, y - other.y) >= radius + other.radius));
}

/** From a dot's centre to the rim of its label. */
function leader(dot, label) {
  const [across, down] = [label.x - dot.x, label.y - dot.y];
  const share = 1 - label.radius / Math.hypot(across, down);
  return `M${dot.x},${dot.y} l${across * share},${down * share}`;
}

/** A function from values to positions, with `ticks`. */
function logScale(values, from, to) {
  const logs = values.map(Math.log10);
  const [low, high] = [Math.min(...logs) - 0.2, Math.max(...logs) + 0.2];
  const scale = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = range(Math.ceil(high) - Math.floor(low))
    .flatMap((n) => (high - low < 3 ? [1, 2, 5] : [1]).map((digit) => digit * 10 ** (Math.floor(low) + n)))
    .filter((tick) => 10 ** low <= tick && tick <= 10 ** high);
  return Object.assign(scale, { ticks, least: 10 ** low });
}
