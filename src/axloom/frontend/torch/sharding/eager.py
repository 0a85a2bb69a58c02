"""Run a sharded model's own Python eagerly, between its sharded calls.

Every rank runs that code on whole tensors. A DTensor is gathered when an operator first reads it,
so one that only passes from one submodule to the next stays cut.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import overrides
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from axloom.errors import RankError
from axloom.frontend.torch.sharding import copies, processes
from axloom.frontend.torch.sharding.copies import WholeCopy, require_alike, with_checked_gradient
from axloom.frontend.torch.sharding.dtensors import is_cut, placed_like, require_same_shape
from axloom.frontend.torch.sharding.state import Moved, current
from axloom.nesting import leaves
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


class Eager(overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.is_checked = False
        """Whether `alike_on_every_rank` is checking this code."""
        self.annotated = WeakIdKeyDictionary()
        """The arguments that globs cut. A submodule that is given one cuts it likewise."""
        self._copies = WeakIdKeyDictionary()
        self._replicas = WeakIdKeyDictionary()
        """The parameters that are whole, each with the version of its local tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = copies.attribute_of(func)
        if name == "__set__" and attribute in ("data", "grad"):
            return self._assign(func, *args)
        if name in _READS_NO_VALUES and attribute not in _VIEWING_ATTRIBUTES:
            return func(*args, **kwargs)
        given = leaves((args, kwargs))  # Pytrees take longer than most operators of `generate` do.
        tensors = [current(leaf) for leaf in given if isinstance(leaf, torch.Tensor)]
        wholes, viewed = {}, []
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
            wholes = {
                tensor: self.whole(tensor) for tensor in tensors if isinstance(tensor, DTensor)
            }
            args, kwargs = tree_map_only(DTensor, wholes.get, (args, kwargs))
        if self._copies:
            memories = set(map(copies.memory_of, (*tensors, *wholes.values())))
            viewed = [each for each in self._copies.values() if each.memory in memories]
        with self.in_recomputations():
            result = (copies.counting_writes(func) if wholes or viewed else func)(*args, **kwargs)
        for each in viewed:
            each.follow(func, result)
        # `weight.add_(x)` and `weight.cpu()` give the weight itself.
        return next((tensor for tensor, whole in wholes.items() if whole is result), result)

    def _assign(self, setter: Any, tensor: torch.Tensor, value: Any) -> None:
        """A DTensor's `data` and `grad` are placed as it is."""
        tensor, attribute = current(tensor), copies.attribute_of(setter)
        self.reconcile()
        if attribute == "data":
            self._copies.pop(tensor, None)
            self._replicas.pop(tensor, None)
        if (
            isinstance(tensor, DTensor)
            and torch.is_tensor(value)
            and not isinstance(value, DTensor)
        ):
            require_same_shape(tensor, value)
            require_alike(f"an assignment to a tensor of {tensor.shape}")
            setattr(tensor, attribute, placed_like(processes.broadcast_from_first(value), tensor))
        else:
            setter(tensor, value)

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
        for tensor, each in list(self._copies.items()):
            each.reconcile(tensor)
        for parameter, version in list(self._replicas.items()):
            if parameter._local_tensor._version != version:
                copies.assign_from_first(parameter, parameter._local_tensor)
                self._replicas[parameter] = parameter._local_tensor._version

    def finish(self) -> None:
        self.reconcile()
        for tensor, each in list(self._copies.items()):
            if not tensor.grad_fn:
                each.release(tensor)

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
            part = tensor._local_tensor
            if isinstance(tensor, torch.nn.Parameter) and not part.is_inference():
                self._replicas.setdefault(tensor, part._version)
            return with_checked_gradient(tensor.to_local())
        known: WholeCopy | None = self._copies.get(tensor)
        if known is None or known.whole.requires_grad != tensor.requires_grad:
            if known:
                known.reconcile(tensor)
                known.release(tensor)
            known = self._copies[tensor] = WholeCopy(tensor)
        elif known.may_be_stale:
            known.reconcile(tensor)
            known.refresh(tensor)
        return known.whole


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


def _plain_if_whole(tensor: DTensor) -> torch.Tensor:
    return tensor if is_cut(tensor) else with_checked_gradient(tensor.to_local())


@contextlib.contextmanager
def gathering() -> Iterator[Eager]:
    """Code under this sees whole tensors. It communicates only if it reads one that is cut."""
    if outer := _current():
        yield outer
        return
    with (eager := Eager()).running():
        yield eager
    eager.finish()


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
