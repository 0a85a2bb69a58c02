"""Compares the traced steps with the model's own `generate`, before a file is written.

The steps are traced once for all sizes, with a cache of ours and a prompt that may come in parts.
A model that allows none of that in some way would otherwise give wrong tokens in silence.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GenerationConfig, GenerationMixin

from axloom.errors import ExportError
from axloom.frontend.torch.language.entries import Entries
from axloom.frontend.torch.language.running import failing_as
from axloom.frontend.torch.language.settings import transcribes
from axloom.language.steps import TOKEN_INPUTS, Stepper
from axloom.shipping.examples import ExportTrace
from axloom.shipping.interface import Interface, Variant, shape_at
from axloom.shipping.limits import Limits

_CASES = {
    "a prompt of one token": (1, [1], 1),
    "a prompt in several parts": (1, [2, 1, 3], 9),
    "a padded batch": (2, [2, 2, 2], 9),
}
"""The batch, the lengths of the prompt's parts, and the length of an encoder's prompt."""
_NEW_TOKENS, _PADDING = 2, 3
"""The padding fills a whole part, as it does beside a much longer prompt."""
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.1
"""On the root mean square of the difference, over the deviation of the logits."""


class _Replayed(Stepper):
    def __init__(self, interface: Interface, vocabulary: int, traces: Sequence[ExportTrace]):
        super().__init__(interface, vocabulary, Limits(max_bytes=1 << 62))
        self._traces = traces

    def run(
        self,
        entry: Interface,
        variant: Variant,
        sizes: Mapping[str, int],
        arrays: Sequence[NDArray[Any]],
        result: int | None,
    ) -> list[NDArray[Any]]:
        shapes = (shape_at(each.shape, sizes) for each in entry.inputs)
        views = [array[tuple(map(slice, shape)) or ...] for array, shape in zip(arrays, shapes)]
        replay = self._traces[variant.graph].replay
        assert replay
        outputs = list(replay(views))
        for view, new in zip(views[len(TOKEN_INPUTS) :], outputs[variant.result_count :]):
            view[...] = new
        return outputs if result is None else [outputs[result]]


def compare(entries: Entries, interface: Interface, traces: Sequence[ExportTrace]) -> None:
    """`traces` has one for each graph of `interface`."""
    stepper = _Replayed(interface, entries.vocabulary, traces)
    is_narrow = any(p.dtype.itemsize == 2 for p in entries.model.parameters())
    for case, (batch, parts, source) in _CASES.items():
        ids = entries.some_tokens(batch, sum(parts))
        encoded = entries.encoder_inputs({"batch": batch, "source": source})
        mask = torch.ones_like(ids)
        if not entries.has_encoder:
            mask[1:, :_PADDING] = 0
        elif "attention_mask" in encoded:
            encoded["attention_mask"][1:, -_PADDING:] = 0
        with failing_as(f"the model's own `generate` fails on {case}"):
            tokens, wanted = _generated(entries, ids, mask, encoded)
        if not np.array_equal(tokens[:, -_NEW_TOKENS:], wanted.argmax(-1).T):
            raise ExportError("the model's `generate` has its own way to choose tokens")
        with failing_as(f"the traced model fails on {case}"):
            sequences = stepper.start(batch, {name: t.numpy() for name, t in encoded.items()})
            for part, visible in zip(tokens[:, : sum(parts)].split(parts, 1), mask.split(parts, 1)):
                got = [sequences.extend(part.numpy(), visible.numpy())]
            got += (sequences.extend(t.numpy()) for t in tokens[:, sum(parts) :].split(1, 1)[:-1])
        is_finite = np.isfinite(wanted)
        difference = np.stack(got)[is_finite] - wanted[is_finite]
        most = (_TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE) * wanted[is_finite].std()
        if not np.sqrt(np.mean(difference**2)) <= most:
            raise ExportError(f"the traced model does not give the logits of `generate` for {case}")


def _generated(
    entries: Entries, ids: torch.Tensor, mask: torch.Tensor, encoded: Mapping[str, torch.Tensor]
) -> tuple[torch.Tensor, NDArray[np.float32]]:
    """The prompt with its greedy tokens, and the logits for each, under none of the defaults."""
    model, given = entries.model, {"input_ids": ids, "attention_mask": mask}
    plain = GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=_NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    if entries.has_encoder:
        ids[:, 0] = plain.decoder_start_token_id = int(ids[0, 0])
        given = {n: t.to(model.dtype) if t.is_floating_point() else t for n, t in encoded.items()}
        given["decoder_input_ids"] = ids
    # One for speech comes down to the usual one, once it has its start tokens.
    usual = functools.partial(GenerationMixin.generate, model)
    generate = usual if transcribes(model) else model.generate
    defaults, model.generation_config = model.generation_config, plain
    try:
        result: Any = generate(**given)
    finally:
        model.generation_config = defaults
    return result.sequences, torch.stack(result.logits).float().numpy()
