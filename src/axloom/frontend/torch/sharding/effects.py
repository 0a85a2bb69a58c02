"""Python code runs only while it is traced, so effects that its graph cannot repeat are refused."""

from __future__ import annotations

import contextlib
import gc
import pickle
import random
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from axloom.errors import ShardingError
from axloom.frontend.torch.aten.randomness import SEED
from axloom.frontend.torch.capture import line_here
from axloom.frontend.torch.sharding.reads import Reads, unwatched
from axloom.frontend.torch.sharding.scalars import as_given, called
from axloom.frontend.torch.sharding.state import current
from axloom.frontend.torch.sharding.symbols import Symbols
from axloom.frontend.torch.sharding.transcripts import Transcript

_SETS_DATA = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
_GRADIENT: Any = torch._C.TensorBase.grad
_READS_MEMORY = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__
_WITHOUT_DROPOUT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_DRAW = "axloom_draw"
_FIRST_STATE = 0x5EED_0FF_5EED_0FF
"""A seed that no user would choose."""


class Effects(TorchDispatchMode):
    """Checks each traced operator, and marks each random one with the generator's state.

    Random operators that start from the same state must give the same numbers: a checkpoint
    restores the generator and runs its dropout again. Traced operators never advance the
    generator, so this mode adds one to its seed for each, and the seed stands for the state.
    """

    supports_higher_order_operators = True

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.symbols = symbols
        self.numbers_read: list[tuple[torch.Tensor, Any]] = []
        """Tensors from outside the call that the code turned into Python numbers, with those."""
        self.transcript = Transcript()
        self.answers: dict[int, tuple[int, int]] = {}
        """By a 0-d argument's id: its version, and which number `item` gives until a write."""
        self._outermost: FrameType | None = None
        self._scalars: dict[int, torch.Tensor] = {}
        self._traced: list[weakref.ref[torch.Tensor]] = []
        self._draws, self._outer_node = 0, torch._C._current_autograd_node()

    @contextlib.contextmanager
    def watching(
        self,
        state: Sequence[torch.Tensor],
        traced: Sequence[torch.Tensor],
        reads: Reads,
        outermost: FrameType,
    ) -> Iterator[None]:
        """`traced` stands for the call's tensors, starting with the real `state`. `outermost` is
        the frame that calls the user's code."""
        self.transcript.note_tensors(traced)
        self._traced += map(weakref.ref, traced[len(state) :])
        before = pickle.dumps((random.getstate(), np.random.get_state()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_FIRST_STATE)
            self._outermost = outermost
            try:
                with _Calls(state, traced, reads, self), self:
                    yield
            finally:
                self._outermost = None  # It holds the traced tensors.
            self._generator_state()
        if pickle.dumps((random.getstate(), np.random.get_state())) != before:
            raise ShardingError(
                "the call draws from `random` or `numpy.random`, so every sharded call would get "
                "the same numbers.\nDraw them with torch, or pass them as a tensor."
            )

    def note_numbers(self, tensor: torch.Tensor) -> None:
        with _disable_current_modes():
            self.numbers_read.append((tensor, tensor.tolist()))

    def require_nothing_kept(self) -> None:
        """Once the trace is over, only the user's code can still hold one of its tensors."""
        torch.clear_autocast_cache()
        for generation in range(3):  # Only the last walks the whole heap.
            if any(each() is not None for each in self._traced):
                gc.collect(generation)
        for kept in (each() for each in self._traced):
            if kept is not None:
                raise ShardingError(
                    f"the call stores a tensor of shape {tuple(kept.shape)} in an object that "
                    "outlives it, as a hook that records activations does. A sharded call cannot "
                    "repeat that.\nReturn the tensor, or copy it into a buffer."
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_real(args[0]) and torch.Tag.inplace in getattr(func, "tags", ()):
            raise ShardingError(
                f"{func} writes to a tensor that is no parameter, buffer or argument.\nRegister "
                "it as a buffer."
            )
        # A higher-order operator runs the user's functions, which must stay watched.
        with unwatched() if isinstance(func, OpOverload) else contextlib.nullcontext():
            if func is torch.ops.aten._local_scalar_dense.default and id(args[0]) in self.answers:
                version, position = self.answers[id(args[0])]
                if args[0]._version == version:
                    return self.symbols.read(position)
            if self._outermost and torch._C._current_autograd_node() is not self._outer_node:
                self.transcript.note_line(line_here(self._outermost))
            real = [x for x in args if _is_real(x)]
            if any(x.is_meta for x in real):
                raise ShardingError(
                    f"{func} reads a tensor on the meta device that is no parameter, buffer or "
                    "argument.\nRegister it as a buffer, or make it on the CPU."
                )
            result = self._draw(func, args, kwargs) if is_random(func) else func(*args, **kwargs)
            self._scalars |= {id(x): x for x in real if x.numel() == 1}
            # PyTorch folds arithmetic on such scalars, so `item` may depend on any of them.
            while func is torch.ops.aten._local_scalar_dense.default and self._scalars:
                self.note_numbers(self._scalars.popitem()[1])
            results = result if isinstance(result, tuple | list) else [result]
            self._traced += [weakref.ref(t) for t in results if isinstance(t, FunctionalTensor)]
            return result

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise ShardingError(
                f"{func} is given a generator, which may differ between the ranks.\nLeave it out, "
                "or draw the numbers outside the model."
            )
        state, self._draws = self._generator_state(), self._draws + 1
        is_recomputed = torch._C._current_autograd_node() is not self._outer_node
        torch.default_generator.manual_seed(state + 1)
        with fx_traceback.annotate({_DRAW: (state, self._draws, is_recomputed)}):
            return func(*args, **kwargs)

    def _generator_state(self) -> int:
        state = torch.default_generator.initial_seed()
        if not _FIRST_STATE <= state <= _FIRST_STATE + self._draws:
            raise ShardingError(
                "the call seeds the random generator, which a sharded call cannot repeat.\nCall "
                "torch.manual_seed outside the model."
            )
        return state


class _Calls(TorchFunctionMode):
    """Checks the calls that never reach the dispatcher. It also replaces a real parameter or buffer
    with the traced one, for code that reaches it through a list or the like, not its module."""

    def __init__(
        self,
        state: Sequence[torch.Tensor],
        traced: Sequence[torch.Tensor],
        reads: Reads,
        effects: Effects,
    ) -> None:
        self._positions = {id(tensor): position for position, tensor in enumerate(state)}
        self._traced, self._snapshot, self._effects = traced, reads.snapshot, effects

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._snapshot.has_tensors:
            args, kwargs = tree_map_only(torch.Tensor, self._replaced, (args, kwargs))
        if func == _SETS_DATA:
            raise ShardingError(
                "the call assigns to a tensor's `data`, which cannot be traced.\nWrite "
                "`x.data.copy_(value)`."
            )
        if func in (_GRADIENT.__get__, _GRADIENT.__set__):
            raise ShardingError(
                "the call uses a tensor's `grad`, which cannot be traced.\nPass the gradient as an "
                "argument."
            )
        if func in _READS_MEMORY and _is_real(args[0]):
            self._effects.note_numbers(args[0])
        result = called(func, args, kwargs)
        with unwatched():
            self._effects.transcript.note_call(func, args, kwargs, result)
            return as_given(result, self._effects.symbols)

    def _replaced(self, tensor: torch.Tensor) -> torch.Tensor:
        real = current(tensor)
        if (position := self._positions.get(id(real))) is None:
            if isinstance(real, DTensor):
                raise ShardingError(
                    "the model uses a DTensor that is none of its parameters, buffers or arguments."
                    "\nRegister it, or pass it."
                )
            return tensor
        guards, traced = self._snapshot.guards, self._traced[position]
        guards.require(f"args[{position}] is {guards.constant(real)}", "a parameter or a buffer")
        if traced.requires_grad and not torch._C._is_fwd_grad_enabled():
            # Only `autograd.Function` switches that off, and it has seen the real tensor already.
            raise ShardingError(
                "an autograd.Function is given a parameter that was not read from its module.\n"
                "Pass the module's attribute."
            )
        return traced


def _is_real(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def is_random(operator: Any) -> bool:
    tags = getattr(operator, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags and operator is not _WITHOUT_DROPOUT


def merge_repeated_draws(module: GraphModule) -> None:
    """Replace a random node with an earlier one that started from the same generator state."""
    earlier: dict[Hashable, Node] = {}
    parts: Counter[int] = Counter()
    for node in list(module.graph.nodes):
        if _DRAW not in node.meta.get("custom", ()) or not is_random(node.target):
            continue
        state, number, is_recomputed = node.meta["custom"][_DRAW]
        parts[number] += 1  # One operator may decompose into several random nodes.
        first = earlier.setdefault((state, parts[number], node.target), node)
        if first is not node:
            # Any node but a seed has operands, which only a recomputation is known to repeat.
            if node.target is not SEED and not is_recomputed:
                raise ShardingError(
                    f"the call restores the random generator to repeat {node.target}, which a "
                    "sharded call cannot do.\nDraw the numbers once, and keep them."
                )
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
