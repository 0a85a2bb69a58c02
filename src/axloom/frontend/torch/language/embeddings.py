"""Exports a sentence-transformers model with its pooling and its tokenizer, for `encode`.

The library's own modules are traced. Only the steps from text to tokens are done anew, so the
whole is compared with the library's `encode` before a file is written.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from axloom import costs
from axloom.errors import ExportError
from axloom.frontend.torch import exporting as from_torch
from axloom.frontend.torch.language.text import documents_of
from axloom.interruptions import reraise_interruption
from axloom.language.embeddings import (
    AXES,
    DOCUMENT,
    ENTRY,
    INPUTS,
    LEAST_LENGTH,
    Embedder,
    Settings,
)
from axloom.language.text import CHAT_TEMPLATE
from axloom.progress import step
from axloom.shipping import exporting
from axloom.shipping.container import compact_json
from axloom.shipping.examples import ExampleCall
from axloom.shipping.exporting import Entry
from axloom.shipping.interface import Interface
from axloom.shipping.writer import require_writable

_SAMPLES = [" The CAT sat on the mat, naïvely. ", "A compiler\nneeds no port", "a"]
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.1
"""On the norm of an embedding's error, over its own."""
_USUAL_LENGTH, _LONGEST_CHECKED, _MOST_TRACES = 128, 1 << 15, 8


def export_with_embeddings(
    pipeline: Any,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    path: Path,
    precision: str,
) -> Interface:
    """`function` is what a plain call of the loaded model runs: `pipeline`, or a Hugging Face
    model. Without example arguments, it is the one inside `pipeline`."""
    require_writable(path)
    is_bare = function is pipeline and not (args or kwargs)
    if is_bare and dynamic:
        raise ExportError("dynamic needs example arguments; without them, all sizes are free")
    try:
        entry, documents = _checked_entry(pipeline)
    except Exception as error:  # The plain call may work where the library's `encode` does not.
        reraise_interruption(error)
        reason = str(error) if isinstance(error, ExportError) else repr(error)
        if is_bare:
            raise ExportError(f"the model cannot be exported with `encode`: {reason}") from error
        warn_of_no_encode(reason, has_pooling=function is pipeline)
        return exporting.export(from_torch, function, args, kwargs, dynamic, path, precision)
    if is_bare:
        names = [each.name for each in entry.call.examples if each.name != "pooling_mask"]
        shape = 1, min(_USUAL_LENGTH, pipeline.max_seq_length)
        kwargs = {name: torch.ones(shape, dtype=torch.int64) for name in names}
        function, dynamic = pipeline.transformers_model, dict.fromkeys(names, AXES)
    if function is pipeline.transformers_model:
        function = _WithEmbedding(pipeline)
    return exporting.export(
        from_torch, function, args, kwargs, dynamic, path, precision, documents, {ENTRY: entry}
    )


def warn_of_no_encode(reason: str, has_pooling: bool = False) -> None:
    lacks = (
        "no `encode`" if has_pooling else "no pooling and no `encode`, so it gives no embeddings"
    )
    warnings.warn(f"the file has {lacks}: {reason}", stacklevel=2)


class _WithEmbedding:
    """The Hugging Face model of a pipeline, with the embedding as one more result."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline, self.__self__ = pipeline, pipeline.transformers_model
        self.__signature__ = inspect.signature(self.__self__.forward)

    def __call__(self, **inputs: torch.Tensor) -> Any:
        def recorded(**features: Any) -> Any:
            outputs.append(forward(**features))
            return outputs[-1]

        outputs, forward = list[Any](), self.__self__.forward
        with mock.patch.object(self.__self__, "forward", recorded):
            embedding = self._pipeline.forward(inputs)["sentence_embedding"]
        outputs[0]["sentence_embedding"] = embedding
        return outputs[0]


class _Embedding:
    """The entry point that `encode` runs."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline, self.__self__ = pipeline, pipeline.transformers_model
        self.poolings = [m for m in pipeline.modules() if not getattr(m, "include_prompt", True)]
        """Those that leave out the prompt."""

    def __call__(self, pooling_mask: torch.Tensor | None = None, **features: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # The library makes this mask from a Python number, which a trace would fix.
            for pooling in self.poolings:
                name, features["prompt_length"] = "_exclude_prompt_from_mask", 1
                stack.enter_context(mock.patch.object(pooling, name, return_value=pooling_mask))
            return self._pipeline.forward(features)["sentence_embedding"].float()


def _checked_entry(pipeline: Any) -> tuple[Entry, dict[str, str]]:
    first = pipeline[0]
    if pipeline.transformers_model is None or not hasattr(first, "modality_config"):
        raise ExportError(f"its first module is a {type(first).__name__}, not a Transformer")
    if "message" in first.modality_config or "text" not in first.modality_config:
        raise ExportError("it takes chat messages or other media, not plain text")
    settings = Settings(
        pipeline.forward(pipeline.preprocess(["a"]))["sentence_embedding"].shape[1],
        min(pipeline.max_seq_length, 1 << 31),
        first.tokenizer.truncation_side,
        pipeline.truncate_dim,
        {name: prompt or "" for name, prompt in pipeline.prompts.items()},
        pipeline.default_prompt_name,
    )
    documents = documents_of(first.tokenizer) | {DOCUMENT: compact_json(settings._asdict())}
    documents.pop(CHAT_TEMPLATE, None)
    function, given = _Embedding(pipeline), pipeline.preprocess(_SAMPLES)
    names = [name for name in INPUTS if name in given] + ["pooling_mask"] * bool(function.poolings)
    examples = {name: torch.ones(2, 2, dtype=torch.int64) for name in names}
    axes = dict.fromkeys(names, AXES)
    entry = Entry(from_torch, ExampleCall(function, (), examples, axes, from_torch.is_array))
    for sizes in _untraced(entry, settings.max_seq_length):
        step("tracing the embedding")
        request = entry.call.request_at(sizes, {n: 2 for n, size in sizes.items() if size > 1})
        entry.traces.append((from_torch.trace_once(request), request))
    step("comparing with encode")
    _compare(pipeline, entry, documents)
    return entry, documents


def _untraced(entry: Entry, longest: int) -> Iterator[dict[str, int]]:
    """The usual sizes, and then any that the traces so far do not serve, such as a length beyond
    a sliding window."""
    for batch, usual in costs.USUAL_EMBEDDED_SIZES:
        lengths = range(LEAST_LENGTH, min(longest, _LONGEST_CHECKED) + 1)
        variants = entry.parsed().variants if entry.traces else []
        for length in (max(min(usual, longest), LEAST_LENGTH), *lengths):
            sizes = {"batch": batch, "length": length}
            if all(variant.objections(sizes) for variant in variants):
                if len(entry.traces) == _MOST_TRACES:
                    raise ExportError("its code differs for too many lengths of text")
                yield sizes
                variants = entry.parsed().variants


def _compare(pipeline: Any, entry: Entry, documents: Mapping[str, str]) -> None:
    interface = entry.parsed()

    def replay(arrays: list[Any]) -> Any:
        variant = interface.variant_for(dict(zip(AXES, arrays[0].shape)))
        run = entry.traces[variant.graph][0].replay
        assert run
        return run(arrays)[0]

    embedder = Embedder(documents, [each.name for each in interface.inputs], replay)
    settings = embedder.settings
    long = "".join(_SAMPLES) * (min(settings.max_seq_length, _LONGEST_CHECKED) // 8 + 1)
    is_narrow = any(each.dtype.itemsize == 2 for each in pipeline.parameters())
    for task in (None, "query", "document"):
        routed = {"task": task} if task else {}
        wanted = pipeline.preprocess([long], **routed)["input_ids"][0].tolist()
        if embedder.tokens([long])[0].ids != wanted:
            raise ExportError(f"it tokenises a {task or 'text'} in a way that a file cannot hold")
        prompt = settings.prompt(settings.prompt_name_for(task)) if task else "The cat: "
        wanted = pipeline.encode(_SAMPLES, prompt=prompt, batch_size=1, **routed)
        got = embedder.embed(_SAMPLES, prompt)[0][:, : settings.truncate_dim]
        most = (_TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE) * np.linalg.norm(wanted)
        if got.shape != wanted.shape or not np.linalg.norm(got - wanted) <= most:
            raise ExportError(f"in a padded batch, it gives a {task or 'text'} another embedding")
