"""The structure of arguments and results: arrays and constants, in tuples, lists and dicts.

{"ids": x, "scale": 2}     <=>     {"dict": {"ids": {"array": 0}, "scale": {"constant": 2}}}

A complex array is `{"complex": n}`, where array `n` is real, with a last axis for the two parts.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from axloom.errors import ExportError, ModelFileError
from axloom.nesting import attributes_of
from axloom.shipping import fields
from axloom.shipping.fields import expect

Tree: TypeAlias = dict[str, Any]
Fill: TypeAlias = Callable[[Sequence[Any]], Any]

_MOST_DEPTH = 32


class Fields(dict[str, Any]):
    """Stands for an object with named fields. Each is also an attribute, and has a position."""

    def __getattribute__(self, name: str) -> Any:
        """A field such as `values` comes before the method of that name."""
        is_field = name in self and not name.startswith("__")
        return self[name] if is_field else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no field {name!r}; the fields are {', '.join(self)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (list(super().items()),)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(super().values())[key]
        return super().__getitem__(key)


def tree_of(
    value: Any, name: str, is_array: Callable[[Any], bool], arrays: list[tuple[str, Any]]
) -> Tree:
    """Adds each array to `arrays`, with a name such as `batch.ids` or `pair.0`."""
    kind = type(value)
    if is_array(value):
        arrays.append((name, value))
        return {"complex" if is_complex(value) else "array": len(arrays) - 1}
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return {"constant": value}
    if kind is float:
        return {"float": repr(value)}
    if issubclass(kind, tuple) and (names := getattr(kind, "__match_args__", None)):
        label, named = "namedtuple", dict(zip(names, value))
    elif issubclass(kind, tuple | list):
        parts = [tree_of(v, f"{name}.{k}", is_array, arrays) for k, v in enumerate(value)]
        return {"tuple" if issubclass(kind, tuple) else "list": parts}
    elif issubclass(kind, Mapping) and all(type(key) is str for key in value):
        label, named = "fields" if dataclasses.is_dataclass(kind) else "dict", dict(value)
    elif dataclasses.is_dataclass(kind):
        label, named = "fields", attributes_of(value)
    elif hasattr(kind, "__array__"):
        raise ExportError(
            f"{name} is a {kind.__module__}.{kind.__name__}, which does not suit the model.\n"
            "Use tensors with PyTorch code, and plain arrays with NumPy code."
        )
    else:
        advice = " For a language model, pass generate=True or use_cache=False." * (
            "Cache" in kind.__name__
        )
        raise ExportError(
            f"{name} is a {kind.__name__}, which a file cannot hold.\nUse arrays, and fixed "
            f"numbers, strings and None, in tuples, lists and dicts with string keys.{advice}"
        )
    return {label: {k: tree_of(v, f"{name}.{k}", is_array, arrays) for k, v in named.items()}}


def is_complex(array: Any) -> bool:
    return "complex" in str(getattr(array, "dtype", ""))


def holds_complex(tree: Tree) -> bool:
    ((label, parts),) = tree.items()
    if label in ("array", "complex", "constant", "float"):
        return label == "complex"
    return any(map(holds_complex, parts if isinstance(parts, list) else parts.values()))


def with_arrays(value: Any, tree: Tree, arrays: Sequence[Any]) -> Any:
    """`value`, from which `tree` was made, with other arrays in it."""
    ((label, parts),) = tree.items()
    kind = type(value)
    if label in ("array", "complex", "constant", "float"):
        return arrays[parts] if label in ("array", "complex") else value
    if label in ("tuple", "list", "namedtuple"):
        trees = parts.values() if label == "namedtuple" else parts
        filled = [with_arrays(each, part, arrays) for each, part in zip(value, trees)]
        return kind._make(filled) if hasattr(kind, "_make") else kind(filled)
    named = {key: with_arrays(child(value, key), part, arrays) for key, part in parts.items()}
    if isinstance(value, collections.defaultdict):
        return kind(value.default_factory, named)
    if isinstance(value, Mapping):
        return kind(**named) if label == "fields" else kind(named)
    # `__post_init__` has run already, and a second run may change the fields again.
    made = copy.copy(value)
    for key, part in named.items():
        object.__setattr__(made, key, part)
    return made


def reordered(tree: Tree) -> Tree:
    """With every key of each dict in another place."""
    ((label, parts),) = tree.items()
    if label in ("tuple", "list"):
        return {label: list(map(reordered, parts))}
    if label in ("dict", "namedtuple", "fields"):
        keys = rotated(list(parts)) if label == "dict" else parts
        return {label: {key: reordered(parts[key]) for key in keys}}
    return tree


def rotated(keys: list[str]) -> list[str]:
    return keys[1:] + keys[:1]


def child(value: Any, key: str) -> Any:
    return value[key] if isinstance(value, Mapping) else getattr(value, key)


def filler(tree: Any, used: list[int], depth: int = 0) -> Fill:
    """Checks `tree`, and gives a function from the arrays to the value. Notes those `used`."""
    expect(depth < _MOST_DEPTH, "a structure is nested too deeply")
    expect(len(fields.typed(tree, dict)) == 1, "a structure has one key")
    ((label, parts),) = tree.items()
    if label in ("array", "complex"):
        used.append(fields.integer(parts, 0))
        return lambda arrays: arrays[parts] if label == "array" else _as_complex(arrays[parts])
    if label in ("constant", "float"):
        value = constant_of(tree)
        return lambda arrays: value
    if label in ("tuple", "list"):
        kind = tuple if label == "tuple" else list
        fills = [filler(part, used, depth + 1) for part in fields.items(parts)]
        return lambda arrays: kind([fill(arrays) for fill in fills])
    named = {
        fields.text(k): filler(v, used, depth + 1) for k, v in fields.typed(parts, dict).items()
    }
    if label == "namedtuple":
        make = _named_tuple(tuple(named))._make
        return lambda arrays: make([fill(arrays) for fill in named.values()])
    mapping = fields.one_of(label, {"dict": dict, "fields": Fields}, "structure")
    return lambda arrays: mapping({key: fill(arrays) for key, fill in named.items()})


def _as_complex(pairs: Any) -> Any:
    is_paired = pairs.shape[-1:] == (2,) and pairs.dtype.name in ("float32", "float64")
    expect(is_paired, "a complex array is not made of pairs of floats")
    return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]


def constant_of(tree: Tree) -> Any:
    if "float" in tree:
        return fields.one_of(tree["float"], SPECIAL_FLOATS, "special float")
    expect(not isinstance(tree["constant"], list | dict), "a constant is a list or an object")
    return tree["constant"]


SPECIAL_FLOATS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


@functools.lru_cache(maxsize=256)
def _named_tuple(names: tuple[str, ...]) -> Any:
    """The standard library accepts only identifiers, so the names cannot become code."""
    try:
        kind = cast(Any, collections.namedtuple("Result", names))
    except (ValueError, SyntaxError) as error:
        raise ModelFileError(str(error)) from None
    # No module has the class, so a process pool could not send a result back.
    kind.__reduce__ = lambda result: (_unpickled, (names, tuple(result)))
    return kind


def _unpickled(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple(names)._make(values)
