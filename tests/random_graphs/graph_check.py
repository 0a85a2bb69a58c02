"""Comparing one seed's program, fused and unfused, with NumPy."""

import contextlib
import dataclasses
import random
import warnings
from unittest import mock

from graph_drawing import draw_program
from graph_reference import NAMES, Reference, Unsuitable
from graph_steps import STEPS
from random_writes import check_writes, draw_writes

import axloom
from axloom import pipeline
from axloom.errors import CompilerFailureWarning, FallbackError, FallbackWarning
from axloom.runtime.cpu.machines import host_target

PLAIN_TARGET = {"cores": 1, "vector_bytes": 16, "vector_registers": 16}


def draw_target(rng):
    """Every one runs on this CPU. With tiny caches, small arrays take the paths of large ones."""
    vector_bytes, registers = rng.choice(((32, 16), (32, 16), (64, 32), (16, 32)))
    l1, l2 = rng.choice(((256, 1 << 10), (512, 4 << 10), (4 << 10, 32 << 10),
                         (32 << 10, 512 << 10), (48 << 10, 2 << 20)))  # fmt: skip
    return {
        "cores": rng.choice((1, 2, 2, 3, 16, 64)),
        "vector_bytes": vector_bytes,
        "vector_registers": registers,
        "l1_bytes": l1,
        "l2_bytes": l2,
        **rng.choice([{}] * 10 + [{"most_operands": 6}, {"most_operations": 3}]),
    }


def compiling_for(**fields):
    target = dataclasses.replace(host_target(1), **fields)
    return mock.patch.object(pipeline, "host_target", lambda cores: target)


def draw_calls(rng):
    """A program, and sometimes the same at other sizes."""
    program = draw_program(rng, STEPS)
    calls = [Reference(program)]
    for _ in range(rng.choice((1, 1, 2)) if rng.random() < 0.12 else 0):
        old = rng.choice(rng.choice(list(program.arguments.values())).shape)
        with contextlib.suppress(Unsuitable):
            calls.append(Reference(program.resized(old, rng.randint(2, 2 * old + 20))))
    return calls


def check_calls(calls, target, disable):
    try:
        check_compiled(calls, target, disable, strict=True)
    except FallbackError as refusal:
        # The one refusal that these programs can earn. The fallback must still be right.
        if "depends on NumPy's layouts" not in str(refusal):
            raise
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            warnings.simplefilter("error", CompilerFailureWarning)
            check_compiled(calls, target, disable, strict=False)


def check_compiled(calls, target, disable, strict):
    scope = dict(NAMES)
    exec(calls[0].program.source, scope)
    with compiling_for(**target):
        compiled = axloom.jit(scope["program"], strict=strict, disable=disable)
        for number, call in enumerate(calls):
            arguments = [argument.make() for argument in call.program.arguments.values()]
            try:
                call.check(compiled(*arguments), arguments)
            except Exception as error:
                error.add_note(reproducer(calls[: number + 1], target, disable))
                raise


def reproducer(calls, target, disable):
    """A script to run beside this file. Its last call is the one that failed."""
    lines = [
        "import axloom, numpy as np",
        "from graph_check import compiling_for",
        "from graph_source import Argument\n",
        calls[0].program.source,
        f"with compiling_for({', '.join(f'{name}={value}' for name, value in target.items())}):",
        f"    compiled = axloom.jit(program, strict=True, disable={disable})",
    ]
    for call in calls:
        made = (f"        {argument}.make()," for argument in call.program.arguments.values())
        lines += ["    results = compiled(", *made, "    )"]
    return "\n".join(lines)


def draw_case(seed):
    rng = random.Random(seed)
    return draw_calls(rng), draw_target(rng)


def seed_reproducer(seed):
    return reproducer(*draw_case(seed), disable=[])


def check_writes_of(seed):
    program, target = draw_writes(seed, "numpy"), draw_target(random.Random(seed))
    disable = ["fusion"] * (seed % 10 == 0)
    with compiling_for(**target):
        return check_writes(program, axloom.jit(program.function(), disable=disable))


def check_seed(seed, unfused_every=1):
    check_writes_of(seed)
    calls, target = draw_case(seed)
    if seed % unfused_every == 0:
        # Its many kernels take most of the time, and compile quickest for a plain target.
        check_calls(calls[:1], PLAIN_TARGET, disable=["fusion"])
    check_calls(calls, target, disable=[])
