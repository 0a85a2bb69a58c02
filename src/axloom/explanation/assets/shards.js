// Which part of a tensor each device holds.
//
// A tensor has a role for each mesh dim: "replicated", "partial" or "cut". Under a cut, the
// device at coordinate c holds the positions p of the cut's axis with p % period // block == c.
// Segments and halos list each device's `ranges` instead, and those of a halo overlap.
"use strict";

/** Each with its mesh `dim`. Outer cuts come first: they leave inner ones unchanged. */
function cutsOf(tensor, axis) {
  const cuts = tensor.roles.map((role, dim) => ({ ...role, dim })).filter((role) => role.kind === "cut");
  return cuts.filter((cut) => axis === undefined || cut.axis === axis).sort((a, b) => b.period - a.period);
}

/** A device's [start, end] pairs within one period. */
function spansOf({ period, block, ranges }, coordinate) {
  if (ranges) return ranges[coordinate] ?? [];
  return [[Math.min(coordinate * block, period), Math.min((coordinate + 1) * block, period)]];
}

function holds(cut, coordinate, position) {
  return spansOf(cut, coordinate).some(([start, end]) => start <= position % cut.period && position % cut.period < end);
}

function localShape(tensor, device) {
  const shape = [...tensor.shape];
  for (const cut of cutsOf(tensor)) {
    const length = sum(spansOf(cut, device[cut.dim]).map(([start, end]) => end - start));
    shape[cut.axis] = (shape[cut.axis] / cut.period) * length;
  }
  return shape;
}

/** As in "[0:8, :]". A cut that recurs along its axis says how often. */
function sliceText(tensor, device) {
  const axisText = (extent, axis) => cutsOf(tensor, axis).map((cut) => {
    const spans = spansOf(cut, device[cut.dim]).map((span) => span.join(":")).join(" + ") || "0:0";
    return cut.period < extent ? `${spans} of every ${cut.period}` : spans;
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
      const listed = cut.ranges?.findIndex((_, coordinate) => holds(cut, coordinate, start));
      owners[cut.dim] = listed === undefined ? Math.floor(within / cut.block) : Math.max(listed, 0);
      const borders = (cut.ranges?.flat() ?? spansOf(cut, owners[cut.dim])).flat();
      end = Math.min(end, ...borders.filter((border) => border > within).map((border) => start - within + border));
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
