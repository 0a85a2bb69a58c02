"""Python code runs only while it is traced. What it does besides computing is refused."""

from __future__ import annotations

import contextlib
import gc
import itertools
import pickle
import random
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
from axloom.frontend.torch.sharding.holders import current
from axloom.frontend.torch.sharding.reads import unwatched
from axloom.frontend.torch.sharding.snapshot import Snapshot

_SETS_DATA = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
_GRADIENT: Any = torch._C.TensorBase.grad
_READS_MEMORY = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__


class Effects(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers_read: list[tuple[torch.Tensor, Any]] = []
        """Tensors from outside the call that the code took Python numbers from, with those."""
        self._scalars: dict[int, torch.Tensor] = {}
        self._traced: list[weakref.ref[torch.Tensor]] = []

    @contextlib.contextmanager
    def watching(self, arguments: Iterable[torch.Tensor]) -> Iterator[None]:
        self._traced += map(weakref.ref, arguments)
        before = _python_generators()
        with _Undispatched(self.numbers_read), self:
            yield
        if _python_generators() != before:
            raise ShardingError(
                "the call draws from `random` or `numpy.random`, so every sharded call would get "
                "the same numbers.\nDraw them with torch, or pass them as a tensor."
            )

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
        # A higher-order operator runs functions of the user's.
        with unwatched() if isinstance(func, OpOverload) else contextlib.nullcontext():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if args and _is_real(args[0]) and torch.Tag.inplace in getattr(func, "tags", ()):
            raise ShardingError(
                f"{func} writes to a tensor that is no parameter, buffer or argument.\nRegister "
                "it as a buffer."
            )
        if any(_is_real(x) and x.is_meta for x in args):
            raise ShardingError(
                f"{func} reads a tensor on the meta device that is no parameter, buffer or "
                "argument.\nRegister it as a buffer, or make it on the CPU."
            )
        result = func(*args, **(kwargs or {}))
        self._scalars |= {id(x): x for x in args if _is_real(x) and x.numel() == 1}
        if func is torch.ops.aten._local_scalar_dense.default:
            # PyTorch folds arithmetic on such scalars, so the number may come from any of them.
            self.numbers_read += [(each, _numbers(each)) for each in self._scalars.values()]
            self._scalars.clear()
        results = result if isinstance(result, tuple | list) else [result]
        self._traced += [weakref.ref(t) for t in results if isinstance(t, FunctionalTensor)]
        return result


class _Undispatched(TorchFunctionMode):
    """Watches what reaches no dispatch mode."""

    def __init__(self, numbers_read: list[tuple[torch.Tensor, Any]]) -> None:
        self._numbers_read = numbers_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
            self._numbers_read.append((args[0], _numbers(args[0])))
        return func(*args, **(kwargs or {}))


def _is_real(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _numbers(tensor: torch.Tensor) -> Any:
    with _disable_current_modes():
        return tensor.tolist()


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


# Code may reach a parameter or a buffer by another way than its module, as through a list.
class StateAliases(TorchFunctionMode):
    """Gives each operation the traced tensor in place of the real one."""

    def __init__(
        self, state: Sequence[torch.Tensor], traced: Sequence[torch.Tensor], snapshot: Snapshot
    ) -> None:
        self._positions = {id(tensor): position for position, tensor in enumerate(state)}
        self._traced, self._snapshot = traced, snapshot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._snapshot.tensors:
            args, kwargs = tree_map_only(torch.Tensor, self._replaced, (args, kwargs))
        return func(*args, **kwargs)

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


# Random operations that start from the same state of the generator give the same numbers.
#
# A checkpoint relies on that: it restores the generator, and runs its dropout again. Traced
# operations never touch the generator, so here its seed counts them instead.
_MARK = "axloom_draw"
_START = 0x5EED_0FF_5EED_0FF
"""No seed that a user would choose."""
_WITHOUT_DROPOUT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class _Draw(NamedTuple):
    state: int
    number: int
    is_recomputed: bool


def is_random(operator: Any) -> bool:
    tags = getattr(operator, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags and operator is not _WITHOUT_DROPOUT


@contextlib.contextmanager
def marking_draws() -> Iterator[None]:
    """The generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_START)
        with _Marker() as marker:
            yield
        marker.state()


def merge_repeated_draws(module: GraphModule) -> None:
    earlier: dict[Hashable, Node] = {}
    parts: Counter[int] = Counter()
    for node in list(module.graph.nodes):
        draw = node.meta.get("custom", {}).get(_MARK)
        if draw is None or not is_random(node.target):
            continue
        parts[draw.number] += 1  # One operation may take several seeds.
        first = earlier.setdefault((draw.state, parts[draw.number], node.target), node)
        if first is not node:
            # Anything but a seed has operands, which only a recomputation is known to repeat.
            if node.target is not SEED and not draw.is_recomputed:
                raise ShardingError(
                    f"the call restores the random generator to repeat {node.target}, which a "
                    "sharded call cannot do.\nDraw the numbers once, and keep them."
                )
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)


class _Marker(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = 0
        self._outer_node = torch._C._current_autograd_node()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func):
            return func(*args, **kwargs)
        if any(isinstance(x, torch.Generator) for x in itertools.chain(args, kwargs.values())):
            raise ShardingError(
                f"{func} is given a generator, which may differ between the ranks.\nLeave it out, "
                "or draw the numbers outside the model."
            )
        is_recomputed = torch._C._current_autograd_node() is not self._outer_node
        draw = _Draw(self.state(), self._draws, is_recomputed)
        self._draws += 1
        torch.default_generator.manual_seed(draw.state + 1)
        with fx_traceback.annotate({_MARK: draw}):
            return func(*args, **kwargs)

    def state(self) -> int:
        state = torch.default_generator.initial_seed()
        if not _START <= state <= _START + self._draws:
            raise ShardingError(
                "the call seeds the random generator, which a sharded call cannot repeat.\nCall "
                "torch.manual_seed outside the model."
            )
        return state
