// A plan's page: lists of its tensors and of its collectives.
"use strict";

/** Rows under headings. `kind` has `row(item)`, `details(item)` and `badge(items)`. */
class ListView {
  #frame;
  #kind;
  #items;
  #chosen;
  #filter;
  #rows = new Map();
  #list = withArrowKeys(html("div.rows"), ".row");

  constructor(frame, title, groups, kind) {
    [this.#frame, this.title, this.#kind] = [frame, title, kind];
    this.#items = Object.values(groups).flat();
    for (const item of this.#items) {
      this.#rows.set(item, html("button.row", { click: () => this.#choose(item) }, kind.row(item)));
    }
    this.#filter = html("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", input: () => this.#fill(groups) });
    this.keys = { "/": () => setTimeout(() => this.#filter.focus()) };
    this.element = html("div.list", html("div.toolbar", this.#filter), this.#list);
    this.#fill(groups);
    this.#chosen = this.#items.find(kind.isNotable) ?? this.#items[0];
  }

  show() {
    if (this.#chosen) this.#choose(this.#chosen);
    else this.#frame.showDetails();
  }

  badgeOf(line) {
    const items = this.#itemsAt(line);
    return items.length > 0 && this.#kind.badge(items);
  }

  chooseLine(line) {
    const items = this.#itemsAt(line);
    if (items.length) this.#choose(resultOf(items), line, items);
    else this.#frame.source.mark([line]);
  }

  #itemsAt(line) {
    return this.#items.filter((item) => item.lines.includes(line));
  }

  #fill(groups) {
    const wanted = this.#filter.value.toLowerCase();
    const matches = (item) => [this.#rows.get(item).textContent, ...(item.names ?? [])]
      .some((text) => text.toLowerCase().includes(wanted));
    const shown = Object.entries(groups).map(([heading, items]) => [heading, items.filter(matches)])
      .filter(([, items]) => items.length);
    refill(this.#list, shown.map(([heading, items]) => [html("h3", heading), items.map((item) => this.#rows.get(item))]),
      shown.length === 0 && html("p.empty", `No ${this.title.toLowerCase()}.`));
    setTabStop(this.#list, ".row");
  }

  #choose(item, line, related = []) {
    const row = this.#rows.get(this.#chosen = item);
    for (const [each, other] of this.#rows) other.classList.toggle("related", related.includes(each));
    if (row.isConnected) {
      setCurrent(this.#list, ".row", row);
      reveal(this.#list, row);
    }
    this.#frame.source.mark(item.lines, line);
    this.#frame.showDetails(this.#kind.details(item));
  }
}

/** Of the items at one line, the one that stands for it: its result, and not a gradient. */
function resultOf(items) {
  return items.findLast((item) => !item.isBackward) ?? items.at(-1);
}

function tensorsView(frame) {
  const { mesh, inputs, outputs, computed } = frame.data;
  const isReplicated = ({ tensor }) => tensor.roles.every((role) => role.kind === "replicated");
  const [forward, backward] = [false, true].map((is) => computed.filter((each) => each.isBackward === is));
  const groups = { Inputs: inputs, Outputs: outputs, Computed: forward, "Computed in the backward pass": backward };
  return new ListView(frame, "Tensors", groups, {
    isNotable: (item) => !isReplicated(item),
    badge: (items) => shardIcon(mesh, resultOf(items).tensor),
    row: (item) => [
      shardIcon(mesh, item.tensor),
      html("span.what", html("span.name", breakable(item.name), repeats(item), lineOf(frame, item)), html("small", item.tensor.type)),
      html("span.amount", isReplicated(item) ? html("small", "replicated") : html("code", item.tensor.placement),
        html("small", formatBytes(item.tensor.held))),
    ],
    details: ({ name, names = [], count, lines, tensor }) => [
      detailsHeading(tensor.type, breakable(name)),
      facts([
        ["On a device", formatBytes(tensor.held)], ["Whole", formatBytes(tensor.whole)],
        count > 1 && ["Occurs", `${count} times`],
      ]),
      html("div.card", rolesOf(mesh, tensor),
        tensor.annotations.length > 0 && html("p", "From ", sentence(tensor.annotations.join(", "))),
        lines.map((line) => frame.source.quoted(line))),
      shardFigures(mesh, [["", tensor]]),
      names.length > 1 && section("It stands for", codeBlock(names.join("\n"), "plain", "Names")),
    ],
  });
}

function collectivesView(frame) {
  const { mesh, collectives } = frame.data;
  const most = collectives.reduce((bytes, each) => Math.max(bytes, each.bytes * each.count), 1);
  const passes = { "Forward pass": false, "Backward pass": true };
  const groups = Object.entries(passes).map(([pass, is]) => [pass, collectives.filter((each) => each.isBackward === is)]);
  const titleOf = ({ kind, dim }) => `${kind} over ${mesh[dim].name}`;
  return new ListView(frame, "Collectives", Object.fromEntries(groups), {
    isNotable: () => true,
    badge: (items) => html("span.tag.collective", { title: items.map(titleOf).join(", ") }, "⇄"),
    row: (item) => [
      html("span.change", shardIcon(mesh, item.before), "→", shardIcon(mesh, item.after)),
      html("span.what", html("span.name", titleOf(item), repeats(item)), html("small.wrapped", sentence(item.cause))),
      html("span.amount", formatBytes(item.bytes), meter((item.bytes * item.count) / most)),
    ],
    details: (item) => [
      detailsHeading(item.before.type, titleOf(item)),
      facts([
        ["On a device", formatBytes(item.bytes)], ["Times a call", String(item.count)],
        ["In all", formatBytes(item.bytes * item.count)], ["Group", counted(mesh[item.dim].size, "device")],
      ]),
      section("Why", html("div.card", html("p", sentence(item.cause)), item.lines.map((line) => frame.source.quoted(line)))),
      shardFigures(mesh, [["Before", item.before], ["After", item.after]], item.dim),
    ],
  });
}

function rolesOf(mesh, tensor) {
  const wording = { replicated: () => "copies it", partial: () => "holds partial sums", cut: ({ axis }) => `cuts axis ${axis}` };
  return html("p", tensor.roles.map((role, dim) => [dim ? "; " : "", html("code", mesh[dim].name), " ", wording[role.kind](role)]));
}

function repeats({ count }) {
  return count > 1 && html("span.times", `×${count}`);
}

function lineOf(frame, { lines }) {
  return lines.length > 0 && html("small", `line ${frame.data.source.lines[lines[0]][1]}`);
}

function showPlan(data) {
  const frame = new Frame(data);
  const kinds = [...groupBy(data.collectives, (each) => each.kind)];
  const notes = {
    ...data.overview,
    "Conflicts, settled by communication cost": data.conflicts,
    Notes: data.notes,
    "Memory a device": data.memory.map(({ of, held, whole }) => `${of}: ${formatBytes(held)} of ${formatBytes(whole)}`),
  };
  const inputs = data.memory.find(({ of }) => of === "inputs");
  frame.start({
    subtitle: counted(deviceCount(data.mesh), "device"),
    figures: [
      ...kinds.map(([kind, items]) => [String(sum(items.map((each) => each.count))), kind]),
      kinds.length === 0 && ["0", "collectives"],
      data.conflicts.length > 0 && [String(data.conflicts.length), data.conflicts.length > 1 ? "conflicts" : "conflict"],
      inputs && [formatBytes(inputs.held), `of inputs on a device, out of ${formatBytes(inputs.whole)}`],
    ],
    views: [tensorsView(frame), collectivesView(frame), ...notesViews(frame, "Notes", notes)],
    hints: [["/", "filter"], ["← → ↑ ↓", "on the mesh: another rank"]],
  });
}

showPlan(pageData());
