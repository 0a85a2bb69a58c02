"""What the `precision` option did, in the words of the report and its page."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from axloom.explanation.source_lines import SourceLine, source_lines
from axloom.explanation.steps import Recording
from axloom.explanation.wording import counted
from axloom.hardware import Gpu
from axloom.options import PRECISIONS

_ON_A_GPU = "nothing is rounded on a GPU, since the option applies only to CPUs"
_NO_LAYER = (
    "no layer has a frozen weight to round. Parameters and buffers are frozen only in a call that "
    "needs no gradient, as under torch.no_grad()"
)


@dataclass(frozen=True)
class LayerReport:
    """A linear layer or a convolution that has a frozen weight."""

    operation: str
    lines: tuple[SourceLine, ...]
    precision: str
    reason: str
    """Why it is wider than was asked for. Empty if it is not."""


class Note(NamedTuple):
    text: str
    lines: tuple[SourceLine, ...] = ()


def describe_layers(recording: Recording) -> list[LayerReport]:
    return [
        LayerReport(each.origin.operation, source_lines([each.origin]), each.precision, each.reason)
        for graph in recording.graphs
        for each in graph.layers
    ]


def precision_notes(recording: Recording) -> list[Note]:
    """A summary, then each reason why layers stayed wider. There are none without the option."""
    if recording.options.precision == "float32":
        return []
    layers = describe_layers(recording)
    on_a_gpu = any(isinstance(graph.target, Gpu) for graph in recording.graphs)
    if not layers:
        return [Note(_ON_A_GPU if on_a_gpu else _NO_LAYER)]
    counts = Counter(layer.precision for layer in layers)
    shares = (f"{counted(counts[p], 'layer')} in {p}" for p in reversed(PRECISIONS) if counts[p])
    notes = [Note(", ".join(shares))]
    wider: dict[tuple[str, str], list[LayerReport]] = defaultdict(list)
    for layer in layers:
        if layer.reason:
            wider[layer.precision, layer.reason].append(layer)
    for (precision, reason), group in wider.items():
        subject = "1 stays" if len(group) == 1 else f"{len(group)} stay"
        lines = dict.fromkeys(line for layer in group for line in layer.lines)
        notes.append(Note(f"{subject} in {precision}: {reason}", tuple(lines)))
    return [*notes, Note(_ON_A_GPU)] if on_a_gpu else notes
