"""The verifier of loop nests."""

from __future__ import annotations

from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Prefetch,
    SortRow,
    Store,
    blocks_of,
    parallel_loops,
    without_bindings,
)
from axloom.ir.axes import offset
from axloom.ir.index import Var, stride_along, variables_of
from axloom.ir.verify import require


def verify_nest(nest: LoopNest) -> None:
    """Raises InvalidIRError. A name used outside its binding is reported as a stray loop."""
    nest = without_bindings(nest)
    require(nest.shared <= set(nest.temporaries), "only temporaries can be shared")
    parallel = {loop.var for loop in parallel_loops(nest.body)}
    writable = {*nest.outputs, *nest.temporaries}
    readable = writable.union(nest.inputs, dict(nest.views))

    def verify_store(store: Store, scope: frozenset[Var]) -> None:
        require(len(store.targets) == len(store.values), "a store needs a value for each target")
        for target, value in zip(store.targets, store.values):
            name = target.tensor.name
            require(target.tensor in writable, f"{name} is written but is not writable")
            require(target.dtype is value.dtype, f"{name} is {target.dtype}, not {value.dtype}")
            require(
                (target.variables | value.variables) <= scope, f"{name} uses a loop it is not in"
            )
            private = target.tensor in nest.temporaries
            require(private or parallel <= scope, f"{name} would be written by several threads")
        for load in store.loads:
            require(load.tensor in readable, f"{load.tensor.name} is read but not declared")

    def verify_block(block: Block, scope: frozenset[Var], may_be_parallel: bool) -> None:
        for statement in block:
            if isinstance(statement, Store):
                verify_store(statement, scope)
            elif isinstance(statement, SortRow):
                for key in statement.keys:
                    name, is_row = key.tensor.name, stride_along(offset(key), statement.var) == 1
                    require(is_row and key.tensor in nest.temporaries, f"{name} cannot be sorted")
                    require(key.variables <= {*scope, statement.var}, f"{name} uses a stray loop")
            elif isinstance(statement, Prefetch):
                require(variables_of(statement.offset) <= scope, "a hint uses a loop it is not in")
            if not isinstance(statement, For | If):
                continue
            inner, is_parallel = scope, False
            if isinstance(statement, For):
                var, is_parallel = statement.var, statement.mark is Mark.PARALLEL
                inner = scope | {var}
                require(var not in scope, f"the loop {var} is nested in itself")
                leads = may_be_parallel and statement is block[-1]
                require(leads or not is_parallel, f"the parallel loop {var} is not outermost")
                if statement.mark in (Mark.VECTORIZE, Mark.UNROLL, Mark.GROUP):
                    require(isinstance(var.extent, int), f"{var} needs a constant extent")
                if statement.mark is Mark.VECTORIZE:
                    is_power = isinstance(var.extent, int) and var.extent.bit_count() == 1
                    require(is_power, f"the vectorized loop {var} needs a power of two as extent")
                    only_stores = all(isinstance(child, Store) for child in statement.body)
                    require(only_stores, f"the vectorized loop {var} is not innermost")
            for condition in statement.conditions:
                require(variables_of(condition) <= inner, f"{condition} uses a loop it is not in")
            for child in blocks_of(statement):
                verify_block(child, inner, is_parallel)

    verify_block(nest.body, frozenset(), may_be_parallel=True)
