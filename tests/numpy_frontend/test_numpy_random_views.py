"""Random chains of views, copies and writes, over changing sizes and layouts.

Run this file with a first seed and a count for a longer, native search.
"""

import random
import sys
import warnings
from dataclasses import replace

import numpy as np
from numpy_comparison import assert_same

import axloom
from axloom import pipeline
from axloom.errors import CompilerFailureWarning
from axloom.ir.interpret import interpret

UNARY = """
    A.T A.reshape(-1) A.ravel() A.reshape(-1,2) A.reshape(2,-1) A.reshape(A.shape[::-1]) A[None]
    A.reshape(-1,order="F") A.copy() np.copy(A) A+1 np.flip(A) A.squeeze() A.swapaxes(0,-1)
    np.ascontiguousarray(A) np.asfortranarray(A) A.astype(int,copy=False) A.sum(0) A.max(-1)
    np.roll(A,K,0) np.pad(A,1) np.concatenate([A,B]) np.stack([A,A],-1) A*B A[[0,-1]] A[...,[1,0]]
    np.zeros_like(A) np.where(A>B,A,0) A.cumsum(0) np.tile(A,2) np.diagonal(A) A@B.T
    np.broadcast_to(A,(2,*A.shape)) A[S] A[S] A[S,S] A[S,S] A[...,S] A[K] A[...,K] A[K,...,None]
"""
WRITES = """
    A[S]=K A[...,S]+=1 A[K]=B[K] A[S]=B[S] A[...]=B A+=B A[A>9]=K A[[0,1]]=K A[S,S]*=2 A[...]=A.T
    np.add(B,1,out=A) np.add.at(A,[0,0],K) A.fill(K) A[1:]=A[:-1] A[::-1]-=A
"""


def arguments(rng):
    rows, columns = rng.choice([1, 2, 4, 6, 6, 8]), rng.choice([2, 4, 5, 6, 6])
    layout = rng.choice(
        [np.array, np.array, np.asfortranarray, lambda x: x.repeat(2, 1)[::-1, ::2]]
    )
    k = rng.randint(-3, 3)
    grid = np.arange(rows * columns).reshape(rows, columns)
    return lambda: (layout(grid.copy()), grid * 3 % 17, k)


def function_of(lines, results):
    namespace = {"np": np}
    exec("\n    ".join(["def function(a0, a1, k):", *lines, f"return {results}"]), namespace)
    return namespace["function"]


def random_function(rng, example):
    def piece(letter, names):
        if letter == "S":
            bounds = (rng.choice(["", "", "", "1", "-1", "2", "-3", "9", "k"]) for _ in range(2))
            return ":".join([*bounds, rng.choice(["", "", "2", "-1", "-2"])])
        return rng.choice(["0", "1", "-1", "k"] if letter == "K" else names + names[-2:])

    lines, names = [], ["a0", "a1"]
    for _ in range(rng.randint(3, 14)):
        writes, first = rng.random() < 0.35, piece("A", names)
        template = rng.choice((WRITES if writes else UNARY).split()).replace("A", first)
        text = "".join(piece(c, names) if c in "BKS" else c for c in template)
        line = text if writes else f"a{len(names)} = {text}"
        try:
            function_of([*lines, line], "None")(*example())
        except (ValueError, IndexError, TypeError, AttributeError):
            continue
        lines.append(line)
        names += [] if writes else [f"a{len(names)}"]
    results = ", ".join(rng.sample(names, min(3, len(names))))
    return function_of(lines, results), [*lines, results]


def run(seed):
    """Whether it compiled."""
    rng = random.Random(seed)
    example = arguments(rng)
    function, lines = random_function(rng, example)
    jitted = axloom.jit(function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("error", CompilerFailureWarning)
        for make in (example, *(arguments(rng) for _ in range(5))):
            ours, theirs = make(), make()
            try:
                expected = function(*theirs)
            except (ValueError, IndexError, TypeError):
                continue
            try:
                assert_same((jitted(*ours), ours), (expected, theirs))
            except Exception as error:
                error.add_note("\n".join([f"seed {seed}", *lines, repr(make())]))
                raise
    return not caught


def interpreting(graph, options, host):
    """Stands for the compiler, which is slower and has tests of its own."""

    def call(inputs, sizes):
        copies = [np.array(array) for array in inputs]  # Results may be views of these.
        results = interpret(replace(graph, outputs=graph.needed, updates=()), copies, sizes)
        for (target, _), value in zip(graph.updates, results[len(graph.outputs) :]):
            inputs[graph.inputs.index(target)][...] = value
        return [np.array(result) for result in results]

    return call


def test_random_programs_agree_with_numpy_and_seldom_fall_back(monkeypatch):
    monkeypatch.setattr(pipeline, "compile_graph", interpreting)
    assert sum(map(run, range(1120, 1160))) >= 36


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(run, range(first, first + count))), "of", count, "compiled; all agree")
