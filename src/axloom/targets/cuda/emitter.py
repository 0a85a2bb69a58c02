"""A loop nest as a CUDA device function.

Every thread runs all of it, and takes one iteration of each block and thread loop. A condition that
differs between threads is never put around a barrier or a shuffle, but around the statements
between them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from axloom.compiler.loops.dependences import reads_memory
from axloom.compiler.loops.ir import (
    Barrier,
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    is_collective,
    loops_marked,
)
from axloom.compiler.loops.threads import Threads
from axloom.hardware import Gpu
from axloom.ir.combiners import SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Read, lookups_in
from axloom.ir.index import Index, Var, minimum, product, stride_along, variables_of
from axloom.ir.magnitudes import Magnitudes
from axloom.ir.rewrite import Rewriter
from axloom.runtime.cuda.launch import VECTOR_ALIGNMENT, DeviceFunction
from axloom.targets.cuda.expressions import CExpressions
from axloom.targets.cuda.scalars import primitive, type_of
from axloom.targets.cuda.storage import Storage
from axloom.targets.cuda.unrolling import copies_of
from axloom.targets.cuda.writer import Writer

_ATOMIC_SUMS = {DType.FLOAT32: "f32", DType.FLOAT64: "f64", DType.INT32: "i32", DType.INT64: "u64"}


def emit_function(nest: LoopNest, threads: Threads, target: Gpu) -> DeviceFunction:
    return _Emitter(nest, threads, target).function()


class _Emitter:
    def __init__(self, nest: LoopNest, threads: Threads, target: Gpu) -> None:
        self._nest, self._threads, self._warp = nest, threads, target.warp
        self._half_room = max(map(self._room_for, loops_marked(nest.body, Mark.COMBINE)), default=0)
        self._storage = Storage(nest, threads.count, target.shared_bytes - 2 * self._half_room)
        self._writer = Writer()
        self._values = CExpressions(self._writer, self._storage.places)
        self._index = self._values.indices
        self._blocks = list(dict.fromkeys(loop.var for loop in loops_marked(nest.body, Mark.BLOCK)))
        self._open: list[Var] = []
        self._vectorized: set[int] = set()

    def function(self) -> DeviceFunction:
        nest, storage = self._nest, self._storage
        self._declare()
        self._block(nest.body, ())
        blocks = product(axis.extent for axis in self._blocks)
        written = {tensor.storage for tensor in nest.outputs}
        updated = written.intersection(tensor.storage for tensor in nest.inputs)
        pointers = [
            (
                f"{'const ' * (tensor in nest.inputs)}{type_of(tensor.dtype)}*",
                f"{'' if tensor.storage in updated else '__restrict__ '}a{number}",
            )
            for number, tensor in enumerate((*nest.inputs, *nest.outputs))
        ]
        pointers += [("char*", "scratch")] if storage.scratch else []
        pointers += [("i32*", "fault")] if self._values.can_fail else []
        symbols = (f"i64 wide_s{number}" for number in range(len(nest.symbols)))
        return DeviceFunction(
            parameters=("idx block", *map(" ".join, pointers), *symbols),
            body="\n".join(self._writer.lines),
            pointers=tuple(kind for kind, _ in pointers),
            symbols=nest.symbols,
            threads=self._threads.count,
            blocks=blocks,
            shared_bytes=storage.shared_bytes + 2 * self._half_room,
            scratch_bytes=storage.scratch_bytes * blocks,
            can_fail=self._values.can_fail,
            vectorized=frozenset(self._vectorized),
            magnitudes=Magnitudes.of((blocks, *self._index.written)),
        )

    def _declare(self) -> None:
        line, names, storage = self._writer.line, self._index.names, self._storage
        for number, symbol in enumerate(self._nest.symbols):
            names[symbol] = f"s{number}"
            line(f"const idx s{number} = wide_s{number};")
        rows, columns = self._threads.shape
        names.update({self._threads.y: "y", self._threads.x: "x"})
        line(f"const idx y = threadIdx.x / {columns} % {rows}, x = threadIdx.x % {columns};")
        left = "block"
        for axis in reversed(self._blocks[1:]):
            extent = self._index(axis.extent)
            outer = self._writer.constant("idx", f"divide({left}, {extent})", "q")
            names[axis] = self._writer.constant("idx", f"{left} - {outer} * ({extent})", "b")
            left = outer
        names.update(dict.fromkeys(self._blocks[:1], left))
        for declaration in storage.declarations:
            line(declaration)
        for start, offset in storage.scratch:
            stride, within = self._index(storage.scratch_bytes), self._index(offset)
            line(f"{start}(scratch + i64(block) * ({stride}) + ({within}));")
        if loops_marked(self._nest.body, Mark.COMBINE):
            line(f"char* room = (char*)shared_memory + {storage.shared_bytes};")
            line("int turn = 0;")

    def _block(self, block: Block, active: tuple[str, ...]) -> None:
        """`active` holds conditions that differ between threads and have no open `if` yet."""
        for are_collective, statements in itertools.groupby(block, lambda s: is_collective([s])):
            with self._writer.only_if(() if are_collective else active):
                for statement in statements:
                    self._statement(statement, active if are_collective else ())

    def _statement(self, statement: Statement, active: tuple[str, ...]) -> None:
        self._values.start_statement()
        if isinstance(statement, Store):
            self._store(statement)
        elif isinstance(statement, Barrier):
            self._writer.line("__syncthreads();")
        elif isinstance(statement, If):
            self._choice(statement, active)
        elif isinstance(statement, For) and statement.mark is Mark.COMBINE:
            self._combination(statement, active)
        elif isinstance(statement, For) and statement.mark is Mark.VECTORIZE:
            self._copy(statement)
        elif isinstance(statement, For):
            self._loop(statement, active)

    def _choice(self, choice: If, active: tuple[str, ...]) -> None:
        conditions = self._index.hold(choice.conditions)
        if not conditions:
            self._block(choice.then, active)
        elif is_collective([choice]) and any(map(self._diverges, choice.conditions)):
            holds = self._writer.constant("bool", " && ".join(conditions), "on")
            self._block(choice.then, (*active, holds))
            self._block(choice.otherwise, (*active, f"!{holds}"))
        else:
            with self._writer.only_if(conditions):
                self._block(choice.then, active)
            if choice.otherwise:
                with self._writer.scope("else"):
                    self._block(choice.otherwise, active)

    def _diverges(self, condition: Index) -> bool:
        own = (self._threads.x, self._threads.y)
        return not variables_of(condition).isdisjoint(own) or reads_memory([condition])

    def _loop(self, loop: For, active: tuple[str, ...]) -> None:
        axis = loop.var
        if loop.mark in (Mark.BLOCK, Mark.THREAD):
            with self._opened(axis):
                self._choice(If(loop.conditions, loop.body), active)
            return
        copies, end, conditions = copies_of(loop, self._storage.places), axis.extent, []
        for condition in loop.conditions:
            step = stride_along(condition, axis)
            # A loop that merely ends early can have its loads issued together.
            must_go_on = is_collective(loop.body) and self._diverges(condition)
            if copies != axis.extent and isinstance(step, int) and step < 0 and not must_go_on:
                end = minimum(end, (condition - axis * step) // -step + 1)
            else:
                conditions.append(condition)
        name, last = self._writer.name("k"), self._index(end)
        self._index.names[axis] = name
        self._writer.line(f"#pragma unroll {copies}")
        with self._writer.scope(f"for (idx {name} = 0; {name} < {last}; ++{name})"):
            self._choice(If(tuple(conditions), loop.body), active)

    @contextmanager
    def _opened(self, axis: Var) -> Iterator[None]:
        self._open.append(axis)
        yield
        self._open.pop()

    def _writers(self, target: Read) -> list[str]:
        """Conditions that pick one writer among the blocks or threads that share the element."""
        is_output = target.tensor in self._nest.outputs
        if not (is_output or target.tensor in self._nest.shared):
            return []
        axes = [*(self._blocks if is_output else ()), self._threads.y, self._threads.x]
        absent = (axis for axis in axes if axis not in self._open and axis.extent != 1)
        return [f"{self._index(axis)} == 0" for axis in absent]

    def _store(self, store: Store) -> None:
        values, (first, *others) = self._values, store.targets
        with self._writer.only_if(self._writers(first)):
            match store:
                case Store(_, (Call("mul", factors, dtype),), combiner) if (
                    combiner is SUM and dtype.is_float and first.tensor not in self._nest.outputs
                ):
                    fused = primitive("fma", dtype, [*map(values, factors), values(first)])
                    self._writer.line(f"{values.element(first)} = {fused};")
                    return
            masks, stored = (
                (store.masked[:1], store.masked[1:]) if store.masked else ((), store.values)
            )
            new = list(map(values, stored))
            places = list(map(values.element, store.targets))
            checks = [*map(values.is_inside, lookups_in(first.at)), *map(values, masks)]
            with self._writer.only_if(checks):
                if store.combiner and first.tensor in self._nest.outputs and not others:
                    self._atomic(store.combiner, first.dtype, places[0], new[0])
                else:
                    self._assign(store, new)

    def _assign(self, store: Store, new: Sequence[str]) -> None:
        if store.combiner:
            state = list(map(self._values, store.targets))
            new = self._values.fold(store.combiner, [t.dtype for t in store.targets], state, new)
        for target, value in zip(store.targets, new):
            self._writer.line(f"{self._values.element(target)} = {value};")

    def _atomic(self, combiner: Combiner, dtype: DType, place: str, value: str) -> None:
        if combiner is SUM and (kind := _ATOMIC_SUMS.get(dtype)):
            self._writer.line(f"atomicAdd(({kind}*)&{place}, {kind}({value}));")
            return
        kind = type_of(dtype)
        with self._writer.scope(
            f"fold_atomically(&{place}, {value}, []({kind} a, {kind} b)", "});"
        ):
            self._writer.line(f"return {self._values.fold(combiner, [dtype], 'a', 'b')[0]};")

    def _copy(self, loop: For) -> None:
        (store,) = loop.body
        assert isinstance(store, Store)
        first = Rewriter({loop.var: 0})
        target, source = first(store.targets[0]), first(store.values[0])
        assert isinstance(target, Read) and isinstance(source, Read)
        is_load = target.tensor not in self._nest.outputs
        arguments = (*self._nest.inputs, *self._nest.outputs)
        self._vectorized.add(arguments.index((source if is_load else target).tensor))
        places = ", ".join(f"&{self._values.element(each)}" for each in (target, source))
        checks = map(self._values.is_inside, lookups_in(target.at))
        with self._writer.only_if([*self._writers(target), *checks]):
            self._writer.line(f"{'load' if is_load else 'store'}<{loop.var.extent}>({places});")

    def _combination(self, loop: For, active: tuple[str, ...]) -> None:
        (store,), values, writer = loop.body, self._values, self._writer
        assert isinstance(store, Store) and store.combiner
        dtypes = [target.dtype for target in store.targets]
        kind, name = writer.name("State"), writer.name("state")

        def parts(of: str) -> list[str]:
            return [f"{of}.part{number}" for number in range(len(dtypes))]

        fields = " ".join(f"{type_of(dtype)} part{n};" for n, dtype in enumerate(dtypes))
        writer.line(f"struct {kind} {{ {fields} }};")
        writer.line(f"{kind} {name} = {{{', '.join(map(values, store.combiner.start(dtypes)))}}};")
        with writer.only_if([*active, *self._index.hold(loop.conditions)]):
            writer.line(f"{name} = {{{', '.join(map(values, store.values))}}};")
        call = f"combine<{loop.var.extent}, {self._stride(loop.var)}>"
        header = f"{name} = {call}({name}, room, {self._half_room}, turn, []({kind} a, {kind} b)"
        with writer.scope(header, "});"):
            folded = values.fold(store.combiner, dtypes, parts("a"), parts("b"))
            writer.line(f"return {kind}{{{', '.join(folded)}}};")
        with writer.only_if([*active, *self._writers(store.targets[0])]):
            self._assign(store, parts(name))

    def _stride(self, axis: Var) -> int:
        return 1 if axis is self._threads.x else self._threads.shape[1]

    def _room_for(self, loop: For) -> int:
        """The bytes of shared memory in which warps leave their parts of a combination."""
        (store,), stride = loop.body, self._stride(loop.var)
        assert isinstance(store, Store) and isinstance(loop.var.extent, int)
        if stride * loop.var.extent <= self._warp:
            return 0
        state = len(store.targets) * max(target.dtype.itemsize for target in store.targets)
        size = self._threads.count // self._warp * min(stride, self._warp) * state
        return size + -size % VECTOR_ALIGNMENT
