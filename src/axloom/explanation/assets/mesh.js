// Drawings of a tensor's shards and of the mesh. A shard and its devices have one colour.
"use strict";

const MOST_STRETCHES = 64;
const MOST_DEVICES = 4096;
const MESH_WIDTH = 420;

/** The last mesh dim that cuts gives the hue, and the others the shade. */
function shardStyle(mesh, tensor, owners) {
  const dims = cutsOf(tensor).map((cut) => cut.dim).sort((a, b) => b - a);
  if (!dims.length) return { "--chroma": 0 };
  const share = (dim) => owners[dim] / mesh[dim].size;
  // Along a long dim, neighbours would look alike without stripes.
  const striped = dims.filter((dim) => mesh[dim].size > 8);
  const shades = [...dims.slice(1).map(share), ...striped.map((dim) => (owners[dim] % 2) / 2)];
  return { "--hue": 250 + 360 * share(dims[0]), "--shade": sum(shades) / (shades.length || 1) };
}

/** The two axes to draw, down and across: those that are cut, and then the last ones. */
function drawnAxes(tensor) {
  const others = range(tensor.shape.length).reverse();
  const axes = [...new Set([...cutsOf(tensor).map((cut) => cut.axis), ...others])].slice(0, 2);
  axes.sort((a, b) => a - b);
  return axes.length < 2 ? [undefined, axes[0]] : axes;
}

/** A rectangle for each block, which says whether it `isHeldBy` a device. */
function shardBlocks(mesh, tensor, width, height, most) {
  const whole = [{ start: 0, end: 1, owners: {} }];
  const [rows, columns] = drawnAxes(tensor).map((axis) => (
    axis === undefined || !tensor.shape[axis] ? whole : stretchesOf(tensor, axis, most)));
  const [down, across] = [height / rows.at(-1).end, width / columns.at(-1).end];
  const blocks = rows.flatMap((row) => columns.map((column) => {
    const owners = { ...row.owners, ...column.owners };
    const rect = svg("rect.shard", {
      x: column.start * across, width: (column.end - column.start) * across,
      y: row.start * down, height: (row.end - row.start) * down,
      style: shardStyle(mesh, tensor, { ...mesh.map(() => 0), ...owners }),
    });
    const corner = (axis) => (axis === drawnAxes(tensor)[0] ? row : column).start;
    const isHeldBy = (device) => cutsOf(tensor).every((cut) => !(cut.dim in owners) || holds(cut, device[cut.dim], corner(cut.axis)));
    return { rect, isHeldBy, centre: [((column.start + column.end) / 2) * across, ((row.start + row.end) / 2) * down] };
  }));
  return { blocks, drawn: [rows.at(-1).end, columns.at(-1).end] };
}

function isPartial(tensor) {
  return tensor.roles.some((role) => role.kind === "partial");
}

/** Small enough for a row of a list. It shows which way the cuts run, not how many there are. */
function shardIcon(mesh, tensor) {
  const coarse = mesh.map(({ size }) => ({ size: Math.min(size, 4) }));
  const roles = tensor.roles.map((role, dim) => ({ ...role, ranges: undefined, period: 12, block: 12 / coarse[dim].size }));
  const { blocks } = shardBlocks(coarse, { roles, shape: tensor.shape.map(() => 12) }, 28, 22, 4);
  return svg("svg.icon", { width: 28, height: 22, "aria-hidden": true },
    blocks.map(({ rect }) => rect), isPartial(tensor) && svg("text", { x: 14, y: 16 }, "Σ"));
}

/** It has `mark(device)`, which outlines that device's part and says what that is. */
function tensorFigure(mesh, tensor, heading) {
  const [width, height] = [heading ? 150 : 300, tensor.shape.length < 2 ? 40 : 128];
  const { blocks, drawn } = shardBlocks(mesh, tensor, width, height, MOST_STRETCHES);
  const [down, across] = drawnAxes(tensor).map((axis, n) => {
    if (axis === undefined) return "";
    const extent = drawn[n] < tensor.shape[axis] ? `first ${drawn[n]}` : tensor.shape[axis];
    return [`axis ${axis}: ${extent}`, ...cutsOf(tensor, axis).map((cut) => mesh[cut.dim].name)].join(" · ");
  });
  const outlines = svg("g.held");
  const sigma = isPartial(tensor) && svg("text.sigma", { dy: "0.35em" }, "Σ");
  const caption = html("figcaption");
  const figure = html("figure.tensor", heading && html("h4", heading),
    svg("svg", { width: width + 24, height: height + 24, role: "img", "aria-label": `${tensor.type} ${tensor.placement}` },
      svg("text", { x: 20 + width / 2, y: 12 }, across),
      svg("text", { transform: `translate(12,${20 + height / 2}) rotate(-90)` }, down),
      svg(`g.${blocks.length > 32 ? "dense" : ""}`, { transform: "translate(20,20)" }, blocks.map(({ rect }) => rect), outlines, sigma)),
    caption);
  const mark = (device) => {
    const held = blocks.filter((block) => block.isHeldBy(device));
    refill(outlines, held.map(({ rect }) => rect.cloneNode()));
    if (sigma) sigma.setAttribute("transform", `translate(${held[0]?.centre ?? [width / 2, height / 2]})`);
    const shape = localShape(tensor, device);
    const bytes = shape.reduce((count, extent) => count * extent, tensor.itemBytes);
    refill(caption, html("code", sliceText(tensor, device)),
      html("small", `${shape.join(" × ") || "one value"}, ${formatBytes(bytes)}`),
      sigma && html("small", "Σ: only a partial result"));
  };
  return { figure, mark };
}

/** Where each rank is drawn: the last dim across, unless the mesh would then be far taller than wide. */
function meshGrid(mesh) {
  const count = Math.min(deviceCount(mesh), MOST_DEVICES);
  const last = mesh.length > 1 && mesh.at(-1).size <= 64 ? mesh.at(-1).size : Math.min(count, 32);
  const others = Math.ceil(count / last);
  const isTurned = mesh.length > 1 && others > 8 && others > last && others <= 128;
  const names = last === mesh.at(-1).size ? [mesh.slice(0, -1), mesh.slice(-1)] : [[], mesh];
  const labels = names.map((dims) => dims.map(({ name, size }) => `${name}: ${size}`).join(" × "));
  const turn = (pair) => (isTurned ? [...pair].reverse() : pair);
  return {
    count,
    shape: turn([others, last]),
    labels: turn(labels),
    steps: turn([last, 1]),
    placeOf: (rank) => turn([Math.floor(rank / last), rank % last]),
  };
}

/** It has `mark(rank)`. With a `groupDim`, devices outside that rank's group along it fade. */
function meshFigure(mesh, tensor, groupDim, onChoose) {
  const grid = meshGrid(mesh);
  const [rows, columns] = grid.shape;
  const across = Math.min(MESH_WIDTH / columns, 44);
  const down = Math.max(across, Math.min(120 / rows, 20));
  const boxOf = (rank) => {
    const [row, column] = grid.placeOf(rank);
    return { x: column * across, y: row * down, width: across, height: down };
  };
  const cells = range(grid.count).map((rank) => svg("rect.shard", {
    ...boxOf(rank), style: shardStyle(mesh, tensor, deviceOf(mesh, rank)), pointerover: () => onChoose(rank),
  }));
  const numbers = across >= 24 && range(grid.count).map((rank) => {
    const { x, y } = boxOf(rank);
    return svg("text.rank", { x: x + across / 2, y: y + down / 2, dy: "0.35em" }, String(rank));
  });
  let chosen = 0;
  const keydown = (event) => {
    const moves = { ArrowUp: -grid.steps[0], ArrowDown: grid.steps[0], ArrowLeft: -grid.steps[1], ArrowRight: grid.steps[1] };
    if (!(event.key in moves)) return;
    event.preventDefault();
    if (cells[chosen + moves[event.key]]) onChoose(chosen + moves[event.key]);
  };
  const outline = svg("rect");
  const caption = html("figcaption", { "aria-live": "polite" });
  const [width, height] = [Math.max(columns * across, 60) + 24, Math.max(rows * down, grid.labels[0] ? 60 : 0) + 24];
  const figure = html("figure.mesh",
    svg("svg", { width, viewBox: `0 0 ${width} ${height}`, tabindex: 0, keydown, role: "application", "aria-label": "Devices" },
      svg("text", { x: 8 + width / 2, y: 12 }, grid.labels[1]),
      svg("text", { transform: `translate(12,${8 + height / 2}) rotate(-90)` }, grid.labels[0]),
      svg(`g.${across < 12 ? "dense" : ""}`, { transform: "translate(20,20)" }, cells, numbers, svg("g.held", outline))),
    caption);
  const mark = (rank) => {
    const device = deviceOf(mesh, chosen = rank);
    for (const pair of Object.entries(boxOf(rank))) outline.setAttribute(...pair);
    if (groupDim !== undefined) {
      const isApart = (other) => deviceOf(mesh, other).some((at, dim) => dim !== groupDim && at !== device[dim]);
      cells.forEach((cell, other) => cell.classList.toggle("apart", isApart(other)));
    }
    refill(caption, html("b", `Rank ${rank}`), " ", mesh.map(({ name }, dim) => `${name} ${device[dim]}`).join(", "),
      grid.count < deviceCount(mesh) && html("small", `The first ${grid.count} devices are drawn.`));
  };
  return { figure, mark };
}

/** It stays the same from one tensor to the next. */
let chosenRank = 0;

/** The mesh, coloured for the first of `tensors`, and each of those [heading, tensor] pairs. */
function shardFigures(mesh, tensors, groupDim) {
  const drawn = tensors.map(([heading, tensor]) => tensorFigure(mesh, tensor, heading));
  const choose = (rank) => {
    devices.mark(chosenRank = rank);
    for (const each of drawn) each.mark(deviceOf(mesh, rank));
  };
  const devices = meshFigure(mesh, tensors[0][1], groupDim, choose);
  choose(chosenRank);
  return [
    section(groupDim === undefined ? "The mesh" : "The devices that exchange it", devices.figure),
    section("What that rank holds", html("div.tensors", drawn.map((each) => each.figure))),
  ];
}
