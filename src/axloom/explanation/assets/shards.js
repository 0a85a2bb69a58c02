// Which part of a tensor each device holds.
//
// A tensor has a role for each mesh dim: "replicated", "partial" or "cut". Under a cut, the
// device at coordinate c holds the positions p of the cut's axis with p % period // block == c.
"use strict";

/** Each with its mesh `dim`. Outer cuts come first: they leave inner ones unchanged. */
function cutsOf(tensor, axis) {
  const cuts = tensor.roles.map((role, dim) => ({ ...role, dim })).filter((role) => role.kind === "cut");
  return cuts.filter((cut) => axis === undefined || cut.axis === axis).sort((a, b) => b.period - a.period);
}

function spanOf({ period, block }, coordinate) {
  return [Math.min(coordinate * block, period), Math.min((coordinate + 1) * block, period)];
}

function localShape(tensor, device) {
  const shape = [...tensor.shape];
  for (const cut of cutsOf(tensor)) {
    const [start, end] = spanOf(cut, device[cut.dim]);
    shape[cut.axis] = (shape[cut.axis] / cut.period) * (end - start);
  }
  return shape;
}

/** As in "[0:8, :]". A cut that recurs along its axis says how often. */
function sliceText(tensor, device) {
  const axisText = (extent, axis) => cutsOf(tensor, axis).map((cut) => {
    const span = spanOf(cut, device[cut.dim]).join(":");
    return cut.period < extent ? `${span} of every ${cut.period}` : span;
  }).join(" and ") || ":";
  return `[${tensor.shape.map(axisText).join(", ")}]`;
}

/** The first stretches of an axis between its cuts, each with its `owners`, a coordinate by mesh dim. */
function stretchesOf(tensor, axis, most) {
  const [cuts, extent] = [cutsOf(tensor, axis), tensor.shape[axis] ?? 1];
  const stretches = [];
  for (let start = 0; start < extent && stretches.length < most; start = stretches.at(-1).end) {
    const owners = {};
    let end = extent;
    for (const cut of cuts) {
      const within = start % cut.period;
      owners[cut.dim] = Math.floor(within / cut.block);
      end = Math.min(end, start - within + spanOf(cut, owners[cut.dim])[1]);
    }
    stretches.push({ start, end, owners });
  }
  return stretches;
}

/** Ranks fill the mesh with the last dim varying fastest. */
function deviceOf(mesh, rank) {
  const device = [];
  for (const { size } of [...mesh].reverse()) {
    device.unshift(rank % size);
    rank = Math.floor(rank / size);
  }
  return device;
}

function deviceCount(mesh) {
  return mesh.reduce((count, { size }) => count * size, 1);
}
