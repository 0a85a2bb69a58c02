"""`export(..., generate=True)`: traces a Hugging Face model's entry points, and writes the file."""

from __future__ import annotations

import contextlib
import itertools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, PreTrainedModel

from axloom.errors import ExportError
from axloom.frontend.torch import exporting as from_torch
from axloom.frontend.torch.language.comparison import compare
from axloom.frontend.torch.language.entries import Entries
from axloom.frontend.torch.language.running import for_inference
from axloom.frontend.torch.language.settings import generation_document
from axloom.frontend.torch.language.text import documents_for
from axloom.ir.axes import point_of
from axloom.ir.graph import Node, Scatter, Write
from axloom.progress import step
from axloom.shipping.container import compact_json
from axloom.shipping.examples import ExampleCall, ExportTrace, TraceRequest
from axloom.shipping.exporting import Entry, Traced
from axloom.shipping.interface import Interface
from axloom.shipping.writer import FileWriter, require_writable, variant_of

_MANY_ROWS, _LONG_TEXT = 256, 1 << 16


def export_for_generation(
    model: Any, examples: Sequence[Any], path: Path, precision: str
) -> Interface:
    """`examples` may hold the input of an encoder that takes no tokens."""
    model = getattr(model, "_orig_mod", model)
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise ExportError(
            f"{type(model).__name__} does not generate text.\n"
            "Use a Hugging Face model with a language-model head, as from AutoModelForCausalLM."
        )
    require_writable(path)
    with for_inference(model):
        return _written(model, _features(model, examples), path, precision)


def _written(model: Any, features: torch.Tensor | None, path: Path, precision: str) -> Interface:
    documents = {"generation": generation_document(model), **documents_for(model)}
    entries = Entries(model, features)
    call, others, encoder = entries.step_call(), {}, []
    names = [each.name for each in call.examples]
    if entries.has_encoder:
        encoder = _covering(encode := entries.encoder_call(), None, "the encoder", {})
        others["entries"] = {"encode": Entry(from_torch, encode, encoder).stored()}
        names += (each.name for each in encode.examples)
    with contextlib.nullcontext() if precision == "float32" else _experts_row_by_row(model):
        token = _covering(call, entries, "a token", {"length": 1})

    def checked(steps: list[Traced]) -> tuple[dict[str, Any], list[Traced]]:
        step("comparing with generate")
        stored = Entry(from_torch, call, steps).stored()
        interface = {**stored, "state": entries.state, "grows": "total", **others}
        traces = [trace for trace, _ in steps + encoder]
        compare(entries, Interface.parse(compact_json(interface)), traces)
        return interface, steps + encoder

    try:
        interface, made = checked(token + _covering(call, entries, "a prompt", {}))
    except ExportError as error:  # As where a state-space model's code loops over the tokens.
        interface, made = checked(token)
        reason = str(error).splitlines()[0]
        warnings.warn(f"a prompt will go in one token at a time, since {reason}", stacklevel=1)
    writer = FileWriter(precision, names)
    graphs = [writer.encoded(*each) for each in made]
    documents["vocabulary"] = json.dumps(entries.vocabulary)
    return writer.write(path, interface, graphs, documents)


@contextlib.contextmanager
def _experts_row_by_row(model: Any) -> Iterator[None]:
    """A token has too few rows to fill an expert's tile, so each row picks its own matrix. In
    float32, reading a matrix once for each row of a batch would cost more than that saves."""
    own = getattr(model.config, "_experts_implementation", None)
    with contextlib.ExitStack() as undo:
        if own in ("auto", "grouped_mm"):
            undo.callback(model.set_experts_implementation, own)
            model.set_experts_implementation("batched_mm")
        yield


def _features(model: Any, examples: Sequence[Any]) -> torch.Tensor | None:
    """An example for an encoder of sound or images."""
    name = model.main_input_name
    if name == "input_ids":
        for each in examples:  # Token ids and their mask say nothing that the export needs.
            if not isinstance(each, torch.Tensor) or each.is_floating_point():
                given = f"{each.dtype} tensor" if torch.is_tensor(each) else type(each).__name__
                raise ExportError(f"only token ids go in to generate, but the export got a {given}")
        return None
    if not model.config.is_encoder_decoder:
        raise ExportError(f"the model takes {name}, which only an encoder-decoder may")
    if examples:
        if len(examples) > 1 or not isinstance(examples[0], torch.Tensor):
            raise ExportError(f"to generate, the only example is one tensor, the model's {name}")
        return examples[0]
    try:
        extractor = AutoFeatureExtractor.from_pretrained(model.name_or_path)
        rate = extractor.sampling_rate
        return torch.as_tensor(extractor(np.zeros(rate), sampling_rate=rate)[name][0])[None]
    except (OSError, ValueError, AttributeError, KeyError) as error:
        raise ExportError(
            f"the shape of the model's {name} is not known.\n"
            f"Give an example of it, or for the command --input '{name}=float32[...]'."
        ) from error


def _covering(
    call: ExampleCall, entries: Entries | None, subject: str, fixed: Mapping[str, int]
) -> list[Traced]:
    """One trace, and another for each corner of the sizes that the code tells apart.

    `entries` is given for a step.
    """
    made: list[Traced] = []
    for sizes in _corners({**call.sizes, **fixed}, entries.context if entries else None):
        if made:
            known = Entry(from_torch, call, made).parsed().variants
            if not all(variant.objections(sizes) for variant in known):
                continue
        step(f"tracing {subject}")
        made.append(_traced_at(sizes, call, entries))
    return made


def _traced_at(sizes: dict[str, int], call: ExampleCall, entries: Entries | None) -> Traced:
    """For as wide a range of sizes as the code allows."""

    def traced(least: dict[str, int]) -> Traced:
        trace = from_torch.trace_once(request := call.request_at(sizes, least))
        trace = _at_corners_too(_as_step(trace) if entries else trace, request)
        variant_of(trace, request)  # It raises if the code has fixed a size.
        return trace, request

    least = {name: 2 for name, size in sizes.items() if size > 1}
    # Without its example's sizes, PyTorch may not know a slice's.
    with contextlib.suppress(ExportError):
        return traced({name: 2 if name == "length" else 1 for name in least})
    if entries and sizes["total"] == entries.context:  # A slice of a table may be whole only there.
        with contextlib.suppress(ExportError):
            return traced(least)
        del least["total"]
    return traced(least)


def _corners(example: dict[str, int], context: int | None) -> Iterator[dict[str, int]]:
    """The example first. A prompt that no trace takes whole goes in parts, so `length` stays."""
    extremes = {
        "batch": (1, _MANY_ROWS),
        "total": (example.get("length", 1), context or _LONG_TEXT),
        "source": (1,),
    }
    choices = ((size, *extremes.get(name, ())) for name, size in example.items())
    return (dict(zip(example, sizes)) for sizes in itertools.product(*choices))


def _at_corners_too(trace: ExportTrace, request: TraceRequest) -> ExportTrace:
    """PyTorch asks whether a size is 1, or a slice is whole, to choose between a view and a copy.
    The comparison with `generate` tries both answers, and so finds any code that they matter to."""
    batch, length, total = (request.symbols.get(n, 1) for n in ("batch", "length", "total"))
    asked = {("!=", gap) for gap in (batch - 1, total - 1, total - length, length - total)}
    return replace(trace, conditions={c: p for c, p in trace.conditions.items() if c not in asked})


def _as_step(trace: ExportTrace) -> ExportTrace:
    """The file says which elements of its state a step writes."""

    def spelled_out(node: Node) -> Node:
        if not (isinstance(node, Write) and node.destination.tensor in trace.arguments):
            return node
        copied, at = (node.destination.tensor[point_of(node.axes)],), node.destination.at
        return Scatter(
            node.results, node.axes, copied, node.origins, node.over, at, node.value, None
        )

    graph = replace(trace.graph, nodes=tuple(map(spelled_out, trace.graph.nodes)))
    return replace(trace, graph=graph, results=trace.results["list"][0])
