"""Writes a loop nest as an LLVM module with explicit vectors. `runtime/abi.py` says how to call it.

Small temporaries go on the stack, from where LLVM promotes them to registers. The others share the
thread's scratch arena.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from axloom import costs
from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    Lifetime,
    LoopNest,
    Mark,
    Prefetch,
    SortRow,
    Store,
    loops_marked,
    parallel_loops,
    statements_in,
    stores_in,
    trip_count,
)
from axloom.compiler.loops.matrices import TileProduct
from axloom.errors import InvalidIRError
from axloom.hardware import Target
from axloom.ir.combiners import ARGMAX, ARGMIN, MIN, SUM, Combiner
from axloom.ir.contraction import is_dot
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Tensor, const, example_bytes, lookups_in
from axloom.ir.index import (
    Index,
    Symbol,
    Var,
    ceil_div,
    hint,
    is_nonnegative,
    maximum,
    next_power_of_two,
    product,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.runtime.abi import ALIGNMENT, KERNEL, SCRATCH_BYTES
from axloom.targets.cpu.amx import AmxMatrices
from axloom.targets.cpu.copies import CopiedRun, copied_run
from axloom.targets.cpu.expressions import ExpressionEmitter
from axloom.targets.cpu.function import LlvmFunction, Value, constant, constants
from axloom.targets.cpu.indices import Lanes
from axloom.targets.cpu.interleaving import interleaved, interleaving_store
from axloom.targets.cpu.matrices import NeonMatrices
from axloom.targets.cpu.memory import Address
from axloom.targets.cpu.sorting import sort_row

_PARAMETERS = {
    KERNEL: "ptr %slots, ptr %arguments, ptr %scratch, ptr %worker",
    SCRATCH_BYTES: "ptr %slots, ptr %arguments",
}


def emit_module(
    nest: LoopNest, target: Target, special: tuple[Mapping[Symbol, int], LoopNest] | None = None
) -> str:
    """`special` has some sizes, and a nest with the same arguments that runs instead at those."""
    functions: dict[str, tuple[LlvmFunction, Value]] = {}
    versions = {".general": nest, ".special": special[1]} if special else {"": nest}
    for suffix, each in versions.items():
        kernel, sizer = _Emitter(each, target), _Emitter(each, target)
        scratch = sizer.exprs.indices.value(scratch_layout(each)[1])
        functions[KERNEL + suffix] = kernel.f, kernel.emit_body()
        functions[SCRATCH_BYTES + suffix] = sizer.f, scratch
    if special:
        for name in _PARAMETERS:
            chooser = _Emitter(nest, target)
            functions[name] = chooser.f, chooser.emit_choice(name, special[0])
    lines, declarations = [], dict[str, str]()
    for name, (f, result) in functions.items():
        entry, _, version = name.partition(".")
        head = f"define {'internal ' if version else ''}i64 @{name}({_PARAMETERS[entry]}) #0"
        lines.append(f"{head} {{\n{f.body()}\n  ret {result}\n}}")
        declarations |= f.declarations
    attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" }'
    return "\n".join([*lines, *declarations.values(), attributes])


class _Emitter:
    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest, self._target, self.f = nest, target, LlvmFunction()
        unchanging = (*nest.inputs, *(view for view, buffer in nest.views if buffer in nest.inputs))
        self.exprs = ExpressionEmitter(self.f, unchanging, target)
        self._indices = self.exprs.indices
        self._matrices: NeonMatrices | AmxMatrices = NeonMatrices(self.f, self.exprs)
        self._written = functools.cache(_written)  # Each copy of an unrolled body asks again.
        first_symbol = len(nest.inputs) + len(nest.outputs)
        for number, symbol in enumerate(nest.symbols, first_symbol):
            self._indices.values[symbol] = self._argument(number, "i64")

    def emit_body(self) -> Value:
        f, nest, bases = self.f, self._nest, self.exprs.bases
        for number, tensor in enumerate((*nest.inputs, *nest.outputs)):
            bases[tensor] = self._argument(number, "ptr")
            if skipped := tensor.start * tensor.dtype.itemsize:
                bases[tensor] = f.offset(bases[tensor], "i8", constant(skipped, "i64"))
        offsets, _ = scratch_layout(nest)
        for buffer in nest.temporaries:
            if buffer in offsets:
                start = self._indices.value(offsets[buffer])
                bases[buffer] = f.offset(Value("%scratch", "ptr"), "i8", start)
            else:
                assert isinstance(buffer.size, int)
                bases[buffer] = f.alloca("i8", buffer.size * buffer.dtype.itemsize)
        bases.update((view, bases[buffer]) for view, buffer in nest.views)
        f.do(f"store i64 0, {self.exprs.faults}")
        has_amx = any(m.matrix and m.matrix.has_own_registers for m in self._target.multiply_adds)
        if has_amx and loops_marked(nest.body, Mark.HOLD):
            self._matrices = AmxMatrices(f, self.exprs, self._target)
        self._block(nest.body)
        self._matrices.release()
        return f.load(self.exprs.faults, "i64")

    def emit_choice(self, name: str, sizes: Mapping[Symbol, int]) -> Value:
        """Call the special version of a function if the symbols have these sizes."""
        f, slot = self.f, self.f.alloca("i64")
        for holds in self._sides([c for s, size in sizes.items() for c in (s - size, size - s)]):
            call = f"call i64 @{name}.{'special' if holds else 'general'}({_PARAMETERS[name]})"
            f.do(f"store {f.here(call, 'i64')}, {slot}")
        return f.load(slot, "i64")

    def _argument(self, number: int, element: str) -> Value:
        f = self.f
        entry = f.offset(Value("%arguments", "ptr"), "i64", constant(number, "i64"))
        return f.load(f.offset(Value("%slots", "ptr"), "i64", f.load(entry, "i64")), element)

    def _block(self, block: Block) -> None:
        for statement in block:
            self.exprs.start_statement()
            if isinstance(statement, Store):
                self._store(statement)
            elif isinstance(statement, SortRow):
                self._sort(statement)
            elif isinstance(statement, Prefetch):
                tensor, offset = statement.tensor, self.exprs.bound(statement.offset)
                place = Address(self.exprs.bases[tensor], tensor.dtype, offset)
                self.exprs.prefetch(place, statement.is_near)
            elif isinstance(statement, If):
                self._if(statement)
            elif not isinstance(statement, For) or statement.mark in (Mark.BLOCK, Mark.THREAD):
                raise InvalidIRError("bindings, barriers, blocks and threads have no CPU code")
            elif statement.mark is Mark.PARALLEL:
                self._parallel(statement)
            elif statement.mark is Mark.VECTORIZE:
                self._vectorized(statement)
            elif statement.mark is Mark.UNROLL:
                self._unrolled(statement)
            elif statement.mark is Mark.HOLD:
                self._held(statement)
            elif statement.mark is Mark.MATRIX:
                self._matrices.multiply(TileProduct.of_step(statement))
            else:
                self._serial(statement)

    @contextmanager
    def _writing(self, block: Block) -> Iterator[None]:
        """Stop loads of the buffers that `block` writes from being hoisted out of this scope."""
        outside = self.exprs.floors
        self.exprs.floors = outside | dict.fromkeys(self._written(block), self.f.depth)
        yield
        self.exprs.floors = outside

    def _sides(self, conditions: Sequence[Index]) -> Iterator[bool]:
        """Open, in turn, each side of `conditions` that can be reached."""
        bound = [self.exprs.bound(condition) for condition in conditions]
        if any(is_nonnegative(-1 - condition) for condition in bound):
            return iter([False])
        holds = self._indices.holds(bound)
        return self.f.branch(holds) if holds else iter([True])

    def _if(self, statement: If) -> None:
        for side in self._sides(statement.conditions) if statement.conditions else [True]:
            self._guarded(statement.then if side else statement.otherwise)

    def _guarded(self, block: Block) -> None:
        with self._writing(block):
            self._block(block)

    def _limited(self, loop: For) -> tuple[Index, list[Index]]:
        return trip_count(loop.var, map(self.exprs.bound, loop.conditions))

    def _serial(self, loop: For) -> None:
        count, conditions = self._limited(loop)
        done = self._copy(loop.var, run) if (run := copied_run(loop)) else 0
        first, left = map(self._indices.value, (done, count - done))
        with self.f.counted_loop(left) as counter, self._writing(loop.body):
            counter = self.f.binary("add", counter, first) if done else counter
            # Between two parallel loops, the inner one's variable may serve a loop of its own.
            outside, known = self._indices.values, self._indices.known
            self._indices.values = outside | {loop.var: counter}
            ended = (c for c in map(self.exprs.bound, loop.conditions) if c not in conditions)
            self._indices.known = (*known, *(c for c in ended if lookups_in([c])))
            self._if(If(tuple(conditions), loop.body))
            self._indices.values, self._indices.known = outside, known

    def _copy(self, var: Var, run: CopiedRun) -> Index:
        """Returns how many of the loop's first steps it has done."""
        count, others = trip_count(var, map(self.exprs.bound, run.conditions))
        if others:
            return 0
        places = [self.exprs.place(access)[0] for access in (run.target, run.source)]
        starts = (p._replace(offset=substitute(p.offset, {var: 0, run.lane: 0})) for p in places)
        size = maximum(count, 0) * run.lane.extent * run.source.dtype.itemsize
        arguments = [*map(self.exprs.memory.address, starts), self._indices.value(size)]
        self.f.do(self.f.declare("llvm.memmove.p0.p0.i64", "void", [*arguments, constant(0, "i1")]))
        return maximum(count, 0)

    def _held(self, loop: For) -> None:
        product = TileProduct.of_step(*loops_marked([loop], Mark.MATRIX))
        for runs in self._sides([side - 1 for side in product.shape]):
            if runs:
                with self._writing(loop.body), self._matrices.holding(product):
                    self._serial(loop)

    def _unrolled(self, loop: For) -> None:
        assert isinstance(loop.var.extent, int)
        count, others = self._limited(loop)
        if found := interleaving_store(loop):
            self._interleave(loop.var, *found)
            return
        match loop.body:
            case (For(mark=Mark.VECTORIZE) as inner,) if isinstance(count, int) and not others:
                if not any(loop.var in variables_of(c) for c in inner.conditions):
                    self.exprs.start_block_of_rows((loop.var, count), _written(loop.body))
        if isinstance(count, int) or others or loop.var.extent > costs.MOST_NESTED_ROWS:
            for step in range(loop.var.extent):
                self.exprs.unrolled[loop.var] = step
                self._if(If(loop.conditions, loop.body))
        else:
            self._until_one_fails(loop, 0)
        del self.exprs.unrolled[loop.var]
        self.exprs.start_block_of_rows(None)

    def _until_one_fails(self, loop: For, step: int) -> None:
        """The rows of a partial tile, each inside the branch of the one before. They then share
        what they load and decode, and the rows that are left out cost one test."""
        self.exprs.unrolled[loop.var] = step
        for runs in self._sides(loop.conditions):
            self._guarded(loop.body if runs else ())
            if runs and step + 1 != loop.var.extent:
                self._until_one_fails(loop, step + 1)

    def _vectorized(self, loop: For) -> None:
        for lanes in self._lanes_of(loop):
            if loop.scan:
                with self._writing(loop.body):
                    self._scan_lanes(*loop.scan, lanes.width)
            else:
                self._block(loop.body)

    def _lanes_of(self, loop: For) -> Iterator[Lanes]:
        """Open the vector loop, unless it is known to have no iteration."""
        count, others = self._limited(loop)
        assert isinstance(loop.var.extent, int)
        needed = count if isinstance(count, int) else loop.var.extent
        if needed <= 0:
            return
        # Touching part of a register would make LLVM keep accumulators in pieces that small.
        width = max(next_power_of_two(needed), min(loop.var.extent, self._target.lanes(4)))
        conditions = others if width == count else list(map(self.exprs.bound, loop.conditions))
        lanes = Lanes(loop.var, width, None if others else count)
        with self.exprs.vectorized(lanes, conditions):
            yield lanes

    def _interleave(self, row: Var, loop: For, store: Store) -> None:
        """Compute every unrolled copy of a vector, and then store them all."""
        exprs, (target,), rows = self.exprs, store.targets, list[Value]()
        for lanes in self._lanes_of(loop):
            for step in range(hint(row.extent)):
                exprs.unrolled[row] = step
                exprs.start_statement()
                rows.append(self.f.splat(exprs(store.values[0]), lanes.width))
            place, count = exprs.place(target)[0], lanes.count
            start = substitute(place.offset, {loop.var: 0}) - exprs.unrolled.pop(row)
        for number, vector in enumerate(interleaved(self.f, rows) if rows else ()):
            assert count is not None
            lane, done = Var("lane", vector.width), number * vector.width
            part = For(lane, (), Mark.VECTORIZE, (count * len(rows) - done - 1 - lane,))
            for lanes in self._lanes_of(part):
                value = self.f.shuffle(vector, None, range(lanes.width))
                at = place._replace(offset=start + done + lane)
                exprs.memory.store(at, value, exprs.mask, may_rewrite=False)

    def _parallel(self, outermost: For) -> None:
        """Write nested parallel loops as one loop that claims tasks. A thread runs the statements
        between two of them only when it moves to another iteration of the outer loop."""
        f, loops = self.f, parallel_loops([outermost])
        tasks = self._indices.value(product(loop.var.extent for loop in loops))
        latest = [f.alloca("i64") for _ in loops]
        for slot in latest:
            f.do(f"store i64 -1, {slot}")
        claim = f"call i64 {f.here('load ptr, ptr %worker', 'ptr').ref}(ptr %worker, {tasks})"
        with f.claiming_loop(claim) as task, self._writing(outermost.body):
            ordinals: list[Value] = []
            for loop in reversed(loops):
                extent = self._indices.value(loop.var.extent)
                ordinals.insert(0, task)
                self._indices.values[loop.var] = f.binary("urem", task, extent)
                task = f.binary("udiv", task, extent)
            for runs in self._sides([c for loop in loops for c in loop.conditions]):
                for loop, ordinal, slot in zip(loops[:-1], ordinals, latest) if runs else ():
                    self._once_for_each(ordinal, slot, loop.body[:-1])
                self._guarded(loops[-1].body if runs else ())

    def _once_for_each(self, ordinal: Value, latest: Value, block: Block) -> None:
        f = self.f
        if block:
            for is_new in f.branch(f.binary("icmp ne", f.load(latest, "i64"), ordinal)):
                self._guarded(block if is_new else ())
            f.do(f"store {ordinal}, {latest}")

    def _sort(self, statement: SortRow) -> None:
        places = (self.exprs.place(key)[0] for key in statement.keys)
        starts = (p._replace(offset=substitute(p.offset, {statement.var: 0})) for p in places)
        row = list(map(self.exprs.memory.address, starts))
        length, wanted = map(self._indices.value, (statement.var.extent, statement.wanted))
        sort_row(self.f, statement, self._target, row, length, wanted)

    def _store(self, store: Store) -> None:
        if store.values == store.targets and not (store.combiner or store.targets[0].children):
            return  # Versioning has proved that a masked store's mask is false here.
        exprs, lanes = self.exprs, self._indices.lanes
        outside = exprs.floors
        exprs.floors = outside | {target.tensor: self.f.depth for target in store.targets}
        places = [exprs.place(target) for target in store.targets]
        if store.combiner and lanes and lanes.var not in store.targets[0].variables:
            self._fold_lanes(store, lanes)
        elif store.combiner and exprs.memory.is_scattered(places[0][0]):
            self._fold_scattered(store, places[0][0])
        elif store.masked:
            picked, value = map(exprs, store.masked)
            picked = self.f.binary("and", picked, exprs.mask) if exprs.mask else picked
            exprs.memory.store_where(places[0][0], value, picked)
        else:
            values = self._folded(store) if store.combiner else [exprs(v) for v in store.values]
            for target, (place, is_inside), value in zip(store.targets, places, values):
                is_own = is_inside and target.tensor in self._nest.temporaries
                mask = None if is_own and store.padded else exprs.mask
                exprs.memory.store(place, value, mask, may_rewrite=is_own)
        exprs.floors = outside

    def _folded(self, store: Store) -> list[Value]:
        exprs, first = self.exprs, store.values[0]
        assert store.combiner is not None
        state = [exprs(target) for target in store.targets]
        is_product = isinstance(first, Call) and first.op == "mul" and first.dtype.is_float
        if store.combiner is SUM and len(state) == 1 and is_product:
            return [self.f.intrinsic("fmuladd", *map(exprs, first.operands), state[0])]
        if isinstance(first, Call) and is_dot(first):
            return [exprs.dots.accumulate(first.op, state[0], *map(exprs, first.operands))]
        dtypes = [target.dtype for target in store.targets]
        return exprs.fold(store.combiner, dtypes, state, [exprs(value) for value in store.values])

    def _fold_scattered(self, store: Store, place: Address) -> None:
        """Update looked-up elements one at a time, which beats a gather and a scatter."""
        exprs, combiner, (term,) = self.exprs, store.combiner, store.values
        assert combiner is not None

        def folded(old: Value, new: Value) -> Value:
            return exprs.fold(combiner, [place.dtype], [old], [new])[0]

        exprs.memory.update_each(place, exprs(term), exprs.mask, folded)

    def _terms(self, store: Store, width: int) -> list[Value]:
        """What each lane folds in. One that is masked off has the identity."""
        f, exprs = self.f, self.exprs
        assert store.combiner is not None
        values = [f.splat(exprs(value), width) for value in store.values]
        start = store.combiner.start([target.dtype for target in store.targets])
        mask = exprs.mask
        return [f.select(mask, v, exprs(s)) for v, s in zip(values, start)] if mask else values

    def _scan_lanes(self, fold: Store, keep: Store, width: int) -> None:
        """Sklansky's scan: the upper half of each group of lanes takes in the last of the lower
        half. So the sums of terms that are not negative never fall, as in a plain loop."""
        f, exprs, combiner = self.f, self.exprs, fold.combiner
        assert combiner is not None
        exprs.start_statement()
        dtypes, values = [target.dtype for target in fold.targets], self._terms(fold, width)
        for half in (1 << level for level in range(width.bit_length() - 1)):
            lasts = [lane // half * half - 1 if lane & half else lane for lane in range(width)]
            folded = exprs.fold(
                combiner, dtypes, [f.shuffle(v, None, lasts) for v in values], values
            )
            is_upper = constants([bool(lane & half) for lane in range(width)], "i1")
            values = [f.select(is_upper, *pair) for pair in zip(folded, values)]
        before = list(map(exprs, fold.targets))
        for target, value in zip(keep.targets, exprs.fold(combiner, dtypes, before, values)):
            exprs.memory.store(exprs.place(target)[0], value, exprs.mask, may_rewrite=False)
        self._fold_into(fold, [f.shuffle(value, None, [width - 1]) for value in values])

    def _fold_lanes(self, store: Store, lanes: Lanes) -> None:
        """Reduce all lanes into one element."""
        combiner = store.combiner
        assert combiner is not None
        dtypes, values = [target.dtype for target in store.targets], self._terms(store, lanes.width)
        if combiner in (ARGMAX, ARGMIN) and lanes.width > 2:
            self._fold_into(store, self._arg_extreme(combiner, dtypes, *values))
        else:
            self._fold_into(store, self._halved(combiner, dtypes, values))

    def _halved(
        self, combiner: Combiner, dtypes: Sequence[DType], values: list[Value]
    ) -> list[Value]:
        """The fold of all lanes, by combining the vectors' halves repeatedly."""
        while half := values[0].width // 2:
            low, high = (
                [self.f.shuffle(value, None, range(start, start + half)) for value in values]
                for start in (0, half)
            )
            values = self.exprs.fold(combiner, dtypes, low, high)
        return values

    def _arg_extreme(
        self, combiner: Combiner, dtypes: Sequence[DType], values: Value, positions: Value
    ) -> list[Value]:
        """The extreme, and then the least position that has it, which is far quicker than folding
        pairs. That is left for a NaN, and for a zero, whose sign the position decides."""
        f, best, kind = self.f, values, dtypes[0]
        order = "fcmp o" if kind.is_float else "icmp s" if kind.is_signed else "icmp u"
        while half := best.width // 2:
            low, high = (f.shuffle(best, None, range(at, at + half)) for at in (0, half))
            is_better = f.binary(order + ("gt" if combiner is ARGMAX else "lt"), high, low)
            best = f.select(is_better, high, low)
        has_it = f.binary("fcmp oeq" if kind.is_float else "icmp eq", values, best)
        candidates = f.select(has_it, positions, self.exprs(MIN.start(dtypes[1:])[0]))
        found = [best, *self._halved(MIN, dtypes[1:], [candidates])]
        if not kind.is_float:
            return found
        has_nan = f.any_lane(f.binary("fcmp uno", values, values))
        is_zero = f.binary("fcmp oeq", best, self.exprs(const(0, kind)))
        slots = [f.alloca(value.type) for value in found]
        for is_rare in f.branch(f.freeze(f.binary("or", has_nan, is_zero)), rare=True):
            results = self._halved(combiner, dtypes, [values, positions]) if is_rare else found
            for value, slot in zip(results, slots):
                f.do(f"store {value}, {slot}")
        return [f.load(slot, value.element) for value, slot in zip(found, slots)]

    def _fold_into(self, store: Store, values: Sequence[Value]) -> None:
        """From inside a vector loop, fold scalars into the store's one element."""
        exprs, combiner, dtypes = self.exprs, store.combiner, [t.dtype for t in store.targets]
        assert combiner is not None
        lanes, self._indices.lanes = self._indices.lanes, None
        places = [exprs.place(target)[0] for target in store.targets]
        state = [exprs.memory.load(place, None) for place in places]
        for place, value in zip(places, exprs.fold(combiner, dtypes, state, values)):
            exprs.memory.store(place, value, None, may_rewrite=False)
        self._indices.lanes = lanes


def _written(block: Block) -> list[Tensor]:
    sorts = (statement for statement in statements_in(block) if isinstance(statement, SortRow))
    places = [*(store.targets for store in stores_in(block)), *(sort.keys for sort in sorts)]
    return [place.tensor for each in places for place in each]


def scratch_layout(nest: LoopNest) -> tuple[dict[Tensor, Index], Index]:
    """The byte offset of each large temporary in a thread's arena, and the arena's size.

    Largest first, each takes the lowest offset that is proved free for its lifetime at every size.
    """
    placed: list[tuple[Lifetime, Index, Index]] = []
    total: Index = 0
    for lifetime in sorted(_large_lifetimes(nest), key=lambda t: -example_bytes(t.buffers[0])):
        size = ceil_div(_bytes(lifetime.buffers[0]), ALIGNMENT) * ALIGNMENT
        taken = [(start, end) for other, start, end in placed if other.overlaps(lifetime)]
        free = (
            place
            for place in sorted([0, *(end for _, end in taken)], key=hint)
            if all(is_nonnegative(place - b) or is_nonnegative(a - place - size) for a, b in taken)
        )
        start = next(free, total)
        placed.append((lifetime, start, start + size))
        total = maximum(total, start + size)
    return {buffer: start for lifetime, start, _ in placed for buffer in lifetime.buffers}, total


def example_scratch_bytes(nest: LoopNest) -> int:
    """The bytes of one thread's temporaries at the example sizes, including those on the stack."""
    offsets, total = scratch_layout(nest)
    return hint(total) + sum(example_bytes(t) for t in nest.temporaries if t not in offsets)


def _large_lifetimes(nest: LoopNest) -> list[Lifetime]:
    known = {buffer for lifetime in nest.lifetimes for buffer in lifetime.buffers}
    end = max((lifetime.last for lifetime in nest.lifetimes), default=0)
    lasting = (Lifetime((buffer,), 0, end) for buffer in nest.temporaries if buffer not in known)
    lifetimes = [*nest.lifetimes, *lasting]
    small = (each for each in lifetimes if _fits_stack(each.buffers[0]))
    on_stack, room = set(), costs.STACK_FRAME_BYTES
    for lifetime in sorted(small, key=lambda each: example_bytes(each.buffers[0])):
        room -= sum(map(example_bytes, lifetime.buffers))
        if room >= 0:
            on_stack.add(lifetime.buffers[0])
    return [each for each in lifetimes if each.buffers[0] not in on_stack]


def _fits_stack(buffer: Tensor) -> bool:
    size = _bytes(buffer)
    return isinstance(size, int) and size <= costs.STACK_TEMPORARY_BYTES


def _bytes(buffer: Tensor) -> Index:
    return buffer.size * buffer.dtype.itemsize
