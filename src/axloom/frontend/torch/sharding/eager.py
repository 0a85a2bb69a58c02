"""Run a sharded model's own Python eagerly, between its sharded calls.

Every rank runs that code on whole tensors. A DTensor is gathered when an operator first reads it,
so one that only passes from one submodule to the next stays cut.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import overrides
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from axloom.errors import RankError
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.dtensors import is_cut, whole_of
from axloom.frontend.torch.sharding.state import Moved, current
from axloom.sharding.annotations import MeshDims

_VIEWING_ATTRIBUTES = {"T", "mT", "H", "mH", "data", "real", "imag"}
_READS_NO_VALUES = {
    *("__get__", "__set__", "__hash__", "__len__", "__repr__", "dim", "element_size", "numel"),
    *("size", "stride", "is_complex", "is_contiguous", "is_floating_point", "is_inference"),
    *("register_hook", "requires_grad_", "retain_grad"),
}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "sqrt", "lerp", "addcmul", "addcdiv"),
    *("clone", "contiguous", "copy", "float", "to", "zero", "zeros_like"),
}
"""Residual connections and optimisers use these. They keep a placement that all operands have."""
_REPORTED = "axloom_reported"
_FUNCTIONS: Any = torch.autograd.function._SingleLevelFunction
"""The base of `autograd.Function`, whose `apply` even a bound alias of a subclass's reaches."""


@dataclass
class _Gathered:
    """A DTensor's whole copy, with the states that both had when they were last equal."""

    whole: torch.Tensor
    version: int
    history: object
    source_versions: object


class Eager(overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.is_checked = False
        """Whether `alike_on_every_rank` is checking this code."""
        self.annotated = WeakIdKeyDictionary()
        """The arguments that globs cut. A submodule that is given one cuts it likewise."""
        self._gathered = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        if name in _READS_NO_VALUES and attribute not in _VIEWING_ATTRIBUTES:
            return func(*args, **kwargs)
        tensors = [*_operands(args), *_operands(kwargs.values())]
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            args, kwargs = tree_map_only(Moved, current, (args, kwargs))
            if _keeps_its_cut(name, args, tensors):
                self.reconcile()
                convert = functools.partial(_on_mesh_of, tensors[0])
                args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
                with self.in_recomputations():
                    result = func(*args, **kwargs)
                self.reconcile()
                return result
            args, kwargs = tree_map_only(DTensor, self.whole, (args, kwargs))
            if attribute == "data":  # Versions would not count a write to that.
                func = torch.Tensor.detach
        with self.in_recomputations():
            return func(*args, **kwargs)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """No mode sees a custom function being applied, but its backward needs whole tensors."""
        if is_outermost := "apply" not in vars(_FUNCTIONS):
            _FUNCTIONS.apply = classmethod(_apply_to_whole_tensors)
        try:
            with self:
                yield
        finally:
            if is_outermost:
                del _FUNCTIONS.apply

    def reconcile(self) -> None:
        """Repeat each write to a DTensor in its whole copy, and the other way round."""
        for tensor, known in list(self._gathered.items()):
            whole = known.whole
            if whole._version != known.version:
                with torch.set_grad_enabled(whole.grad_fn is not known.history):
                    tensor.copy_(DTensor.from_local(whole, tensor.device_mesh))
            elif known.source_versions is None:  # Any write to it would have gone unseen.
                del self._gathered[tensor]
                continue
            elif _versions(tensor) != known.source_versions:
                with torch.no_grad():
                    whole.copy_(whole_of(tensor))
            else:
                continue
            self._note(tensor, whole)

    def in_recomputations(self) -> contextlib.AbstractContextManager[Any]:
        """A checkpoint repeats the code when it unpacks a tensor, and needs this mode then."""
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if not hooks:
            return contextlib.nullcontext()

        def unpack(saved: Any) -> Any:
            with self.running():
                return hooks[1](saved)

        return torch.autograd.graph.saved_tensors_hooks(hooks[0], unpack)

    def whole(self, tensor: DTensor) -> torch.Tensor:
        if not is_cut(tensor):
            return _with_checked_gradient(tensor.to_local())
        known = self._gathered.get(tensor)
        if known is None or known.whole.requires_grad != tensor.requires_grad:
            # The copy outlives this operator's gradient mode, and needs a version.
            with torch.inference_mode(False), torch.enable_grad():
                self._note(tensor, _with_checked_gradient(whole_of(tensor).clone()))
        return self._gathered[tensor].whole  # type: ignore[no-any-return]

    def _note(self, tensor: DTensor, whole: torch.Tensor) -> None:
        self._gathered[tensor] = _Gathered(whole, whole._version, whole.grad_fn, _versions(tensor))


def _operands(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Pytrees would take longer than most operators of `generate` do."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield current(value)
        elif isinstance(value, tuple | list | dict):
            yield from _operands(value.values() if isinstance(value, dict) else value)


def _current() -> Eager | None:
    stack = overrides._get_current_function_mode_stack()
    return next((mode for mode in stack if isinstance(mode, Eager)), None)


def _apply_to_whole_tensors(function: type, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own functions include those that convert DTensors."""
    if not function.__module__.startswith(("torch.distributed.", "axloom.")):
        with suspended() as eager:
            given = (current(arg) if isinstance(arg, Moved) else arg for arg in args)
            args = tuple(eager.whole(a) if eager and isinstance(a, DTensor) else a for a in given)
    return super(_FUNCTIONS, function).apply(*args, **kwargs)


def _versions(tensor: DTensor) -> object:
    """None if it was made in inference mode."""
    both = tensor, tensor._local_tensor
    return None if any(t.is_inference() for t in both) else [t._version for t in both]


def _keeps_its_cut(name: str, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    first = tensors[0]
    if not isinstance(first, DTensor):
        return False
    if name == "index_select" and len(args) == 3 and not first.requires_grad:  # As in beam search.
        return not any(each.is_shard(args[1] % first.ndim) for each in first.placements)
    layouts = {(tensor.shape, getattr(tensor, "placements", None)) for tensor in tensors}
    is_sum = any(each.is_partial() for each in first.placements)
    return name.removesuffix("_") in _ELEMENTWISE and len(layouts) == 1 and not is_sum


def _on_mesh_of(other: Any, tensor: torch.Tensor) -> DTensor:
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, other.device_mesh)


def _with_checked_gradient(whole: torch.Tensor) -> torch.Tensor:
    """Each rank keeps its part of this tensor's gradient, so all must have the same."""
    if whole.grad_fn:
        whole.register_hook(lambda gradient: require_alike("a gradient", gradient))
    return whole


def _plain_if_whole(tensor: DTensor) -> torch.Tensor:
    return tensor if is_cut(tensor) else _with_checked_gradient(tensor.to_local())


def require_alike(subject: str, values: Any = ()) -> None:
    """Raise RankError unless every rank is at `subject`, with equal plain tensors in `values`."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    processes.agree(zlib.crc32(subject.encode()), processes.checksum(tensors))


@contextlib.contextmanager
def gathering() -> Iterator[Eager]:
    """Code under this sees whole tensors. It communicates only if it reads one that is cut."""
    if outer := _current():
        yield outer
        return
    with (eager := Eager()).running():
        yield eager
    eager.reconcile()


@contextlib.contextmanager
def suspended() -> Iterator[Eager | None]:
    """For code that handles DTensors itself. It must report its own failure to the other ranks."""
    if (eager := _current()) is None:
        yield None
        return
    stack = overrides._get_current_function_mode_stack()
    _replace_modes(stack, others := [mode for mode in stack if mode is not eager])
    try:
        eager.reconcile()
        with eager.in_recomputations():
            yield eager
        eager.reconcile()
    except Exception as error:
        setattr(error, _REPORTED, True)
        raise
    finally:
        _replace_modes(others, stack)


def _replace_modes(old: Sequence[Any], new: Sequence[Any]) -> None:
    for _ in old:
        torch._C._pop_torch_function_stack()
    for mode in new:
        torch._C._push_on_torch_function_stack(mode)


def alike_on_every_rank(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    annotated: Sequence[tuple[torch.Tensor, MeshDims]] = (),
) -> Any:
    """Call `function` eagerly, with the first rank's random numbers.

    The ranks compare its arguments, each submodule that it calls, each tensor that it gathers and
    its results. So if they take different branches to any effect, all raise RankError.
    """
    with gathering() as eager:
        eager.annotated.update(annotated)
        if eager.is_checked:
            return function(*args, **kwargs)
        with suspended():
            require_alike(f"the start of {name}", (args, kwargs))
            own_state = torch.get_rng_state()
            first_state = processes.broadcast_from_first(own_state)
        eager.is_checked = True
        try:
            torch.set_rng_state(first_state)
            results = function(*args, **kwargs)
        except Exception as error:
            if isinstance(error, RankError) or hasattr(error, _REPORTED):
                raise
            with suspended(), processes.reporting_failure():
                raise
        finally:
            eager.is_checked = False
            if not torch.equal(own_state, first_state):
                torch.set_rng_state(own_state)
        with suspended():
            if any(isinstance(leaf, DTensor) and not is_cut(leaf) for leaf in tree_leaves(results)):
                results = tree_map_only(DTensor, _plain_if_whole, results)
            require_alike(f"the end of {name}", results)
        return results
