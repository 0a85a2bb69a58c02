"""Checks a call of a loaded model, and gives its row-major arrays and its named sizes."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom.errors import ArgumentError
from axloom.shipping.interface import Input, Interface
from axloom.shipping.trees import Tree, child, constant_of


class _Complex(NamedTuple):
    """An argument that the model takes as pairs of reals."""

    value: Any


class Binder:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._trees = {each.name: each.tree for each in interface.parameters}
        self._positional = [each.name for each in interface.parameters if each.is_positional]
        self._required = [each.name for each in interface.parameters if each.has_arrays]

    def arrays(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[NDArray[Any]]:
        """An array for each of the model's inputs, in order."""
        if len(args) > len(self._positional):
            most = len(self._positional)
            raise self._refusal(f"{len(args)} positional arguments were given, for at most {most}")
        given = dict(zip(self._positional, args))
        for name in kwargs:
            if name not in self._trees:
                raise self._refusal(f"there is no argument {name!r}")
            if name in given:
                raise self._refusal(f"the argument {name!r} was given twice")
        given.update(kwargs)
        for name in self._required:
            if name not in given:
                raise self._refusal(f"the argument {name!r} is missing")
        if ordered := self._interface.ordered:
            _check_order("the keywords", kwargs, ordered)
        found: list[Any] = [None] * len(self._interface.inputs)
        for name, value in given.items():
            _collect(value, self._trees[name], name, found, ordered is not None)
        return list(map(_array, found, self._interface.inputs))

    def sizes(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        first_seen: dict[str, str] = {}
        for shape, wanted in zip(shapes, self._interface.inputs):
            problem = f"{wanted.name} has shape {shape}, but the model takes {wanted}"
            if len(shape) != len(wanted.shape):
                raise ArgumentError(problem)
            for axis, (actual, extent) in enumerate(zip(shape, wanted.shape)):
                if isinstance(extent, int):
                    if actual != extent:
                        raise ArgumentError(f"{problem}: axis {axis} must be {extent}")
                    continue
                place = first_seen.setdefault(extent, f"axis {axis} of {wanted.name}")
                if sizes.setdefault(extent, actual) != actual:
                    raise ArgumentError(f"{problem}, and {extent} is {sizes[extent]} in {place}")
        return sizes

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{problem}; the model takes {self._interface}")


def _collect(value: Any, tree: Tree, name: str, found: list[Any], is_ordered: bool) -> None:
    ((label, parts),) = tree.items()
    if label == "array":
        found[parts] = value
    elif label == "complex":
        found[parts] = _Complex(value)
    elif label in ("constant", "float"):
        if repr(value) != repr(fixed := constant_of(tree)):
            raise ArgumentError(
                f"{name} is {reprlib.repr(value)}, but was fixed at {reprlib.repr(fixed)} when the "
                "model was exported. Only arrays can vary."
            )
    elif label in ("tuple", "list", "namedtuple"):
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            raise ArgumentError(f"{name} must be a tuple or list of {len(parts)}, not {_a(value)}")
        named = parts.items() if label == "namedtuple" else enumerate(parts)
        for item, (key, part) in zip(value, named):
            _collect(item, part, f"{name}.{key}", found, is_ordered)
    else:
        is_mapping = isinstance(value, Mapping)
        if set(value) != set(parts) if is_mapping else not all(hasattr(value, k) for k in parts):
            raise ArgumentError(f"{name} must have the keys {list(parts)}, not {_a(value)}")
        if is_ordered and is_mapping and label == "dict":
            _check_order(f"the keys of {name}", value, parts)
        for key, part in parts.items():
            _collect(child(value, key), part, f"{name}.{key}", found, is_ordered)


def _check_order(subject: str, given: Collection[str], wanted: Collection[str]) -> None:
    if [key for key in given if key in wanted] != [key for key in wanted if key in given]:
        raise ArgumentError(
            f"{subject} must come in the order {list(wanted)}, as when the model was exported, "
            "since its code depends on the order of a dict."
        )


def _a(value: Any) -> str:
    if isinstance(value, Mapping):
        return reprlib.repr(list(value))
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{length}"


def _array(value: Any, wanted: Input) -> NDArray[Any]:
    array = value if type(value) is np.ndarray else converted(value, wanted)
    if array.dtype != wanted.dtype.numpy:
        raise ArgumentError(f"{wanted.name} is {array.dtype}, but the model takes {wanted}")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _pairs(value: Any, wanted: Input) -> NDArray[Any]:
    # DLPack cannot carry PyTorch's mark on a lazily conjugated view.
    value = value.resolve_conj() if hasattr(value, "resolve_conj") else value
    array = value if type(value) is np.ndarray else converted(value, wanted)
    if array.dtype != (dtype := np.result_type(wanted.dtype.numpy, np.complex64)):
        raise ArgumentError(f"{wanted.name} is {array.dtype}, but the model takes {dtype}")
    return array[..., None].view(array.real.dtype)


def converted(value: Any, wanted: Input) -> NDArray[Any]:
    if isinstance(value, _Complex):
        return _pairs(value.value, wanted)
    if isinstance(value, np.memmap | np.generic):
        return np.asarray(value)
    # Any other subclass, such as a masked array, has a meaning beyond its elements.
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"{wanted.name} is {_a(value)}, but the model takes {wanted}: a plain NumPy array, or "
            "a tensor with DLPack"
        )
    try:
        # DLPack drops PyTorch's mark on a lazily negated view.
        return np.from_dlpack(value.resolve_neg() if hasattr(value, "resolve_neg") else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{wanted.name} cannot be read as {wanted} on the CPU: {error}"
        ) from None
