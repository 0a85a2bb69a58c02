"""Feeding tokens to a model that was exported for generation, and keeping its state."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom import costs
from axloom.errors import ArgumentError, LimitError
from axloom.ir.dtype import DType
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.memory import zeroed_arrays
from axloom.runtime.program import SizeValues, growing
from axloom.runtime.runner import Runner
from axloom.shipping import fields
from axloom.shipping.ahead import (
    Stated,
    by_variant,
    calls_in,
    compile_ahead,
    ranges_of,
    require_within,
    stated_calls,
)
from axloom.shipping.arguments import Binder
from axloom.shipping.fields import expect, inside
from axloom.shipping.interface import CAPACITY, Form, Input, Interface, Variant, shape_at
from axloom.shipping.limits import Limits
from axloom.shipping.plans import Calls, Plans
from axloom.shipping.source import ModelFile
from axloom.shipping.vocabulary import held_as

TOKEN_INPUTS = [
    Input("tokens", DType.INT64, ("batch", "length")),
    Input("mask", DType.BOOL, ("batch", "total")),
    Input("positions", DType.INT64, ("batch", "length")),
]
"""What a step takes first. Its state follows, and then what the encoder gave."""
EVERY_POSITION, LAST_POSITION = 0, 1
"""The numbers of a step's results, which are logits."""


class _Ahead(NamedTuple):
    """A plan that is safe for some steps of one token."""

    runner: Runner
    sizes: list[SizeValues]


class Stepper(ABC):
    """A model's entry points: a step, and for an encoder-decoder the encoder."""

    def __init__(self, interface: Interface, vocabulary: int, limits: Limits) -> None:
        self.step, self.encoder = interface, interface.entries.get("encode")
        self.vocabulary, self.limits = vocabulary, limits
        first = [*TOKEN_INPUTS, *interface.state]
        is_step = interface.inputs[: len(first)] == first and interface.grows == "total"
        expect(is_step and all(v.result_count == 2 for v in interface.variants), "it has no step")
        self.from_encoder = interface.inputs[len(first) :]
        expect(self.encoder or not self.from_encoder, "its step needs an encoder")
        has_state = self.encoder and (self.encoder.state or self.encoder.grows)
        expect(not has_state, "its encoder has state")
        self._lasting = interface.variants[0].sizes.keys() - {"length", "total"}
        known = {"batch", *(self.encoder.variants[0].sizes if self.encoder else ())}
        expect(self._lasting <= known, "its step has a size that its encoder lacks")
        for each in interface.inputs[len(TOKEN_INPUTS) :]:
            is_fixed = "length" not in each.shape and (each in first or "total" not in each.shape)
            expect(is_fixed, f"the shape of {each.name} changes from step to step")
        self.encoder_inputs = [each.name for each in self.encoder.inputs] if self.encoder else []
        most = max(variant.sizes["total"].most for variant in interface.variants)
        self.context = most if most < fields.LARGEST else None

    def start(self, batch: int, encoded: Mapping[str, Any] | None = None) -> Sequences:
        """`encoded` has the encoder's arguments."""
        sizes, given = {"batch": batch}, list[NDArray[Any]]()
        if self.encoder:
            binder = Binder(self.encoder)
            arrays = binder.arrays((), encoded or {})
            sizes = binder.sizes([array.shape for array in arrays])
            variant = self.encoder.variant_for(sizes)
            given = self.run(self.encoder, variant, sizes, arrays, None)
            if sizes.setdefault("batch", batch) != batch:
                raise ArgumentError(
                    f"the encoder has {sizes['batch']} rows, for a batch of {batch}"
                )
        wanted = [(each.dtype.numpy, shape_at(each.shape, sizes)) for each in self.from_encoder]
        expect([(a.dtype, a.shape) for a in given] == wanted, "its encoder does not fit its step")
        kept = list(zeroed_arrays([(array.shape, array.dtype) for array in given]))
        for copy, array in zip(kept, given):
            copy[...] = array  # Every step reads these, which is quicker in huge pages.
        return Sequences(self, {name: sizes[name] for name in self._lasting}, kept)

    @abstractmethod
    def run(
        self,
        entry: Interface,
        variant: Variant,
        sizes: Mapping[str, int],
        arrays: Sequence[NDArray[Any]],
        result: int | None,
    ) -> list[NDArray[Any]]:
        """Updates the state among `arrays`, and gives that result, or all of them."""

    def tokens_ahead(self, variant: Variant, sizes: Mapping[str, int]) -> _Ahead | None:
        """The steps of one token from these sizes on, if they can be checked all at once."""
        return None

    def elements(self, sizes: Mapping[str, int]) -> int:
        """What the default limits grow with."""
        return sizes.get("batch", 1) * sizes.get("total", 1)


class Steps(Stepper):
    """The compiled steps of a file. Any number of threads may use them, each on its own state."""

    def __init__(self, source: ModelFile, limits: Limits) -> None:
        with inside("its vocabulary"):
            text = source.contents.documents.get("vocabulary", "")
            vocabulary = fields.integer(fields.parsed(text), 1)
        super().__init__(source.interface, vocabulary, limits)
        self._source = source
        self._plans: dict[object, Plans] = {}

    def run(
        self,
        entry: Interface,
        variant: Variant,
        sizes: Mapping[str, int],
        arrays: Sequence[NDArray[Any]],
        result: int | None,
    ) -> list[NDArray[Any]]:
        key = variant.graph, sizes.get("batch") == 1, result
        if (plans := self._plans.get(key)) is None:
            with compilation_lock:
                if key not in self._plans:
                    self._compile_for_conversation(entry, sizes, result)
            plans = self._plans[key]
        values = plans.form.values(sizes)
        return plans.runner_within(self.limits, self.elements(sizes), values)(arrays, values)

    def tokens_ahead(self, variant: Variant, sizes: Mapping[str, int]) -> _Ahead | None:
        plans = self._plans.get((variant.graph, sizes["batch"] == 1, LAST_POSITION))
        if not plans or "total" not in plans.form.free:
            return None
        first, most = sizes["total"], min(sizes[CAPACITY], variant.sizes["total"].most)
        totals = range(first, min(first + costs.TOKENS_CHECKED_AHEAD, most + 1))
        calls = calls_in({name: range(n, n + 1) for name, n in sizes.items()} | {"total": totals})
        if next(by_variant(self.step, calls))[1].length < len(totals):
            return None  # Another graph takes over.
        values, at = plans.form.values(sizes), plans.form.free.index("total")
        runner = plans.usual_runner(
            self.limits, self.elements(sizes), growing(values, at, len(totals))
        )
        ahead = [(*values[:at], total, *values[at + 1 :]) for total in totals]
        return _Ahead(runner, ahead) if runner else None

    def elements(self, sizes: Mapping[str, int]) -> int:
        return super().elements(sizes) + self._source.weights.elements

    def compile_ahead(self, stated: Stated) -> None:
        """Its `length` counts all the tokens of a row, in the prompt and in the reply."""
        step, encoder = self.step, self.encoder
        longest = self.context or costs.LONGEST_ASSUMED_TEXT
        own = encoder.variants[0].sizes if encoder else {}
        ranges = ranges_of(stated, dict.fromkeys(own) | {"batch": 1, "length": longest})
        require_within(ranges, {"length": self.context or fields.LARGEST})
        totals = range(1, ranges["length"][-1] + 1)
        ranges |= {"length": totals[: costs.PROMPT_CHUNK_TOKENS], "total": totals}
        calls = calls_in({name: ranges[name] for name in step.variants[0].sizes})
        calls = calls.where(calls.sizes["length"] <= calls.sizes["total"])
        longer = calls.where(calls.sizes["length"] > 1)
        wanted = [(step, *found, LAST_POSITION) for found in by_variant(step, calls)]
        wanted += ((step, *found, EVERY_POSITION) for found in by_variant(step, longer))
        if encoder:
            sources = stated_calls(encoder, {name: ranges[name] for name in own})
            self._compile([(encoder, *found, None) for found in sources], is_promised=True)
        self._compile(wanted, is_promised=True)

    def _compile_for_conversation(
        self, entry: Interface, sizes: Mapping[str, int], result: int | None
    ) -> None:
        """With the plan for a first step come those for all that may follow it."""
        ranges = {name: range(sizes[name], sizes[name] + 1) for name in entry.variants[0].sizes}
        found = list(by_variant(entry, calls_in(ranges)))
        if result == LAST_POSITION:
            # Only a decoder's conversation goes on with further prompts.
            lengths = range(1, 2 if self.encoder else costs.PROMPT_CHUNK_TOKENS + 1)
            totals = range(2, max(self.context or costs.LONGEST_ASSUMED_TEXT, 2) + 1)
            later = calls_in(ranges | {"length": lengths, "total": totals}, 256)
            found += by_variant(entry, later.where(later.sizes["length"] < later.sizes["total"]))
        self._compile([(entry, *each, result) for each in found], is_promised=False)

    def _compile(
        self, wanted: Iterable[tuple[Interface, Variant, Calls, int | None]], is_promised: bool
    ) -> None:
        """Other threads see the new plans only once they are all chosen."""
        made, jobs = dict[object, Plans](), []
        for entry, variant, calls, result in wanted:
            if entry.grows:
                calls = calls._replace(sizes={**calls.sizes, CAPACITY: calls.sizes[entry.grows]})
            is_single = np.broadcast_to(calls.sizes.get("batch", 0) == 1, calls.length)
            for is_alone in (True, False):
                key, own = (variant.graph, is_alone, result), calls.where(is_single == is_alone)
                if own.length and key not in self._plans:
                    made[key] = made.get(key) or self._plans_for(entry, variant, is_alone, result)
                    jobs.append((made[key], own))
        compile_ahead(jobs, self.limits, self.elements, is_promised)
        self._plans |= made

    def _plans_for(
        self, entry: Interface, variant: Variant, is_alone: bool, result: int | None
    ) -> Plans:
        """They do not depend on the first call, so one plan serves a whole conversation."""
        usual = {**costs.USUAL_GENERATION_SIZES, **({"batch": 1} if is_alone else {})}
        usual = {
            name: min(max(usual.get(name, size.example), size.least), size.most)
            for name, size in variant.sizes.items()
        }
        if variant.objections(usual):
            usual = variant.example | ({"batch": 1} if is_alone else {})
        free = [name for name in variant.form.free if not (is_alone and name == "batch")]
        if entry.grows:
            free, usual = [*free, CAPACITY], {**usual, CAPACITY: usual[entry.grows]}
        form = Form(tuple(free), None if result is None else (result,), is_rolled=True)
        return Plans(self._source, variant, form, usual)


class Sequences:
    """A batch of texts so far, as the model's state. After an exception it must not be used."""

    def __init__(self, model: Stepper, sizes: dict[str, int], encoded: list[NDArray[Any]]) -> None:
        self.length = 0
        self.longest = fields.LARGEST
        """The length that the texts are not expected to pass, which saves clearing spare room."""
        self._model, self._sizes, self._encoded = model, {**sizes, CAPACITY: 0}, encoded
        self._mask = np.zeros((sizes["batch"], 0), bool)
        """True beyond the texts."""
        self._padding = np.zeros((sizes["batch"], 1), np.int64)
        """How many of each row's tokens are padding."""
        self._state: list[NDArray[Any]] = []
        self._ready: dict[int, tuple[Runner, SizeValues, NDArray[np.int64]]] = {}
        """For some lengths, the step that adds a token, and that token's positions."""

    def extend(
        self, ids: NDArray[Any], mask: NDArray[Any] | None = None, every_position: bool = False
    ) -> NDArray[np.float32]:
        """The logits after the last of `ids`, or after each."""
        count, context = ids.shape[1], self._model.context
        assert ids.shape == (self._sizes["batch"], count) and count and ids.dtype == np.int64
        is_plain = count == 1 and mask is None and not every_position
        if is_plain and (ready := self._ready.get(self.length)):
            # The weights have pushed Python out of the caches, so each line takes microseconds.
            runner, values, positions = ready
            arrays = [ids.copy(), self._mask, positions, *self._state, *self._encoded]
            self.length += 1
            return self._checked(runner(arrays, values))
        self._ready = {}
        if context and self.length + count > context:
            raise ArgumentError(
                f"{self.length + count:,} tokens are more than the model's context of {context:,}"
            )
        if self.length + count > self._sizes[CAPACITY]:
            self._grow(self.length + count)
        start, parts = self.length, []
        self._mask[:, start : start + count] = True if mask is None else mask
        while (done := self.length - start) < count:
            variant, sizes = self._next_step(count - done)
            logits = self._step(variant, sizes, ids[:, done:], every_position)
            parts += [logits] if every_position else []
        if is_plain and (ahead := self._model.tokens_ahead(variant, sizes)):
            lengths = range(start, start + len(ahead.sizes))
            ahead_positions = np.array(lengths, np.int64)[:, None, None] - self._padding
            steps = zip(itertools.repeat(ahead.runner), ahead.sizes, ahead_positions)
            self._ready = dict(zip(lengths, steps))
        return np.concatenate(parts, 1) if len(parts) > 1 else logits

    def crop(self, length: int) -> bool:
        """Forget the tokens from `length` on, unless some state is a summary of them all."""
        step = self._model.step
        if length < self.length:
            if any(step.grows not in each.shape for each in step.state):
                return False
            for each, array in zip(step.state, self._state):  # State grows by zeros.
                array.swapaxes(0, each.shape.index(step.grows))[length : self.length] = 0
            self.length = length
        self._mask[:, self.length :], self._ready = True, {}
        self._padding = (~self._mask).sum(1, np.int64, keepdims=True)
        return True

    def _checked(self, results: Sequence[NDArray[Any]], *positions: int) -> NDArray[np.float32]:
        (logits,), shape = results, (self._sizes["batch"], *positions, self._model.vocabulary)
        expect(logits.shape == shape and logits.dtype == np.float32, "its step gives no logits")
        return logits

    def _next_step(self, waiting: int) -> tuple[Variant, dict[str, int]]:
        """As many tokens as some graph takes."""
        step = self._model.step
        longest = max(variant.sizes["length"].most for variant in step.variants)
        chunk = max(costs.PROMPT_CHUNK_TOKENS // self._sizes["batch"], costs.LEAST_PROMPT_CHUNK)
        for length in range(min(waiting, longest, chunk), 0, -1):
            sizes = {**self._sizes, "length": length, "total": self.length + length}
            if length == 1 or not all(variant.objections(sizes) for variant in step.variants):
                break
        return step.variant_for(sizes), sizes

    def _step(
        self, variant: Variant, sizes: dict[str, int], ids: NDArray[Any], every_position: bool
    ) -> NDArray[np.float32]:
        model, length, total = self._model, sizes["length"], sizes["total"]
        mask = self._mask[:, self.length : total]
        padding = self._padding + (~mask).cumsum(1, np.int64)
        positions = np.multiply(np.arange(self.length, total) - padding, mask, order="C")
        tokens = ids[:, :length].copy()
        arrays = [tokens, self._mask, positions, *self._state, *self._encoded]
        result = EVERY_POSITION if every_position and length > 1 else LAST_POSITION
        results = model.run(model.step, variant, sizes, arrays, result)
        logits = self._checked(results, *[length] * (result == EVERY_POSITION))
        self.length, self._padding = total, padding[:, -1:]
        return logits.reshape(len(ids), length, -1) if every_position else logits

    def _grow(self, total: int) -> None:
        """Arrays are replaced a few at a time, so that little is held twice."""
        model, step = self._model, self._model.step
        expected = self.longest - total if self.longest >= total else fields.LARGEST
        spare = max(total // costs.SPARE_TOKEN_SHARE, min(costs.LEAST_SPARE_TOKENS, expected))
        sizes = {**self._sizes, CAPACITY: min(total + spare, model.context or fields.LARGEST)}
        layouts = [
            (shape_at(step.stored_shape(each), sizes), held_as(step.stored_dtype(each)).numpy)
            for each in step.state
        ]
        wanted = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts)
        if wanted > (most := model.limits.bytes_for(model.elements({**sizes, "total": total}))):
            raise LimitError.of_bytes(wanted, most, "its state")
        mask, self._mask = self._mask, np.ones((sizes["batch"], sizes[CAPACITY]), bool)
        self._mask[:, : mask.shape[1]] = mask
        old, self._state = self._state[::-1], []
        for array in zeroed_arrays(layouts):
            self._state.append(array)
            if old:
                smaller = old.pop()
                array[tuple(map(slice, smaller.shape))] = smaller
        self._sizes = sizes
