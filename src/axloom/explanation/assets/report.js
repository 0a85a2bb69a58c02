// A report's page.
"use strict";

const NOTHING_TRACED = `The call has no array operation that could be traced, or none that needs a kernel. \
PyTorch does not trace a function that has a graph break inside a loop.`;

function showReport(data) {
  const frame = new Frame(data);
  const [kernels, fallbacks, calls] = ["kernel", "fallback", "library call"]
    .map((kind) => data.steps.filter((step) => step.kind === kind));
  const count = (steps, noun) => [String(steps.length), noun + (steps.length === 1 ? "" : "s")];
  const seconds = sum(data.steps.map((step) => step.seconds ?? 0));
  frame.start({
    subtitle: data.target,
    figures: [
      count(kernels, "kernel"),
      calls.length > 0 && count(calls, "library call"),
      count(fallbacks, "fallback"),
      [formatBytes(sum(kernels.map((kernel) => kernel.read + kernel.written))), "moved"],
      seconds > 0 && [formatSeconds(seconds), "in all"],
    ],
    views: [
      ...stepViews(frame, seconds > 0),
      ...notesViews(frame, "Not compiled", { "Left to eager because": data.uncompiled }),
      ...notesViews(frame, "Precision", { [`Asked for ${data.precision}`]: data.rounding }),
      ...notesViews(frame, "Recompilations", { "Compiled again because": data.recompilations }),
    ],
    hints: [["[ ]", "stage"], ["+ - 0", "zoom"], ["Enter", "open or fold layers"]],
  });
}

function stepViews(frame, isTimed) {
  if (!frame.data.steps.length) {
    return notesViews(frame, "Kernels", { "Nothing to compile": [NOTHING_TRACED] });
  }
  const kernels = new KernelsView(frame);
  return [kernels, new StagesView(frame, kernels), ...(isTimed ? [new ProfileView(frame, kernels)] : [])];
}

showReport(pageData());
