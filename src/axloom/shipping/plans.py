"""A plan from the cache, ready to run. It needs no pass of the compiler, nor their imports."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from axloom.errors import LimitError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Origin
from axloom.ir.index import Index, Symbol, minimum, product, size_value
from axloom.ir.kernel import Cluster, Kernel
from axloom.runtime.cpu.code import KernelCode, known_code
from axloom.runtime.cpu.executable import Executable
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.cpu.plan import segments
from axloom.shipping.container import Weight
from axloom.shipping.formulas import Formula
from axloom.shipping.requirements import Requirements
from axloom.shipping.vocabulary import DTYPES, held_as


class KernelEvicted(Exception):
    """The cache has a plan, but no longer all of its machine code."""


class ModelHost(NumpyHost):
    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        return super().allocator(shape, strides, held_as(dtype))


@dataclass(frozen=True, eq=False)
class _CompiledCluster(Cluster):
    """What the runtime asks of a cluster, without the operations that it is derived from."""

    inputs: tuple[Tensor, ...] = ()
    origins: tuple[Origin, ...] = ()
    work: Index = 0
    signature: tuple[str, tuple[Symbol, ...]] = ("", ())


class Plan:
    def __init__(self, stored: bytes, symbols: Mapping[str, Symbol], host: ModelHost) -> None:
        self._plan = plan = json.loads(stored)
        self._symbols, self._host = symbols, host
        self.requirements = Requirements(*plan["requirements"])
        self._sizes = sizes = [_size(formula, symbols) for formula in plan["sizes"]]
        self._origins = [Origin(*each) for each in plan["origins"]]
        self._tensors = [
            Tensor(
                "", tuple(sizes[n] for n in shape), DTYPES[dtype], tuple(sizes[n] for n in steps)
            )
            for dtype, shape, steps in plan["tensors"]
        ]
        self.executable = self._executable(plan["steps"], tuple(symbols.values()))
        self._once = self._executable(plan["once"], ())

    def result_bytes(self, sizes: Mapping[str, int]) -> int:
        return self._bytes(self._plan["steps"]["outputs"], sizes)

    def frozen(
        self, weights: Mapping[str, Weight], shared: dict[str, Any], most_bytes: int
    ) -> list[Any]:
        """The inputs that follow a call's own. What is made of weights is kept in `shared`."""
        plan, meanings = self._plan, self._plan["once_meanings"]
        if not shared.keys() >= set(meanings):
            if (wanted := self._bytes(plan["once"]["outputs"], {})) > most_bytes:
                raise LimitError.of_bytes(wanted, most_bytes, "packed weights")
            self._once.workspaces.most_bytes = most_bytes
            computed = self._once([weights[name].array for name in plan["once_inputs"]])
            self._once.workspaces.idle.clear()
            for meaning, array in zip(meanings, computed):
                shared.setdefault(meaning, array)
        read = [weights[name].array for name in plan["input_names"] if name in weights]
        return [*read, *(shared[meaning] for meaning in meanings)]

    def _bytes(self, numbers: Sequence[int], sizes: Mapping[str, int]) -> int:
        values = {
            self._symbols[name]: size for name, size in sizes.items() if name in self._symbols
        }
        return sum(size_value(t.size, values) * t.dtype.itemsize for t in self._of(numbers))

    def _executable(self, program: dict[str, Any], symbols: tuple[Symbol, ...]) -> Executable:
        code: dict[Cluster, KernelCode] = {}

        def cluster(stored: dict[str, Any]) -> Cluster:
            made = _CompiledCluster(
                nodes=(),
                shared=(),
                inputs=self._of(stored["inputs"]),
                outputs=self._of(stored["outputs"]),
                origins=tuple(self._origins[number] for number in stored["origins"]),
                work=self._sizes[stored["work"]],
                signature=("", tuple(self._symbols[name] for name in stored["symbols"])),
            )
            code[made] = known_code(stored["code"]) or _evicted()
            return made

        kernels = [
            Kernel(tuple(map(cluster, independent)), tuple(map(cluster, tail)))
            for independent, tail in program["kernels"]
        ]
        graph = Graph(symbols, self._of(program["inputs"]), (), self._of(program["outputs"]))
        return Executable(graph, segments(kernels), code, self._host)

    def _of(self, numbers: Sequence[int]) -> tuple[Tensor, ...]:
        return tuple([self._tensors[number] for number in numbers])


def _size(formula: Formula, symbols: Mapping[str, Symbol]) -> Index:
    if isinstance(formula, int | str):
        return symbols[formula] if isinstance(formula, str) else formula
    name, parts = formula[0], [_size(part, symbols) for part in formula[1:]]
    if name in ("add", "mul"):
        return sum(parts) if name == "add" else product(parts)
    return minimum(*parts) if name == "min" else parts[0] // parts[1]


def _evicted() -> NoReturn:
    raise KernelEvicted
