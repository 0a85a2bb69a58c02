import contextlib
import os
import random

import numpy as np
import pytest
from fuzz_graphs import outcomes
from graph_check import check_seed, draw_case, seed_reproducer
from graph_drawing import draw_program
from graph_reference import NAMES, Reference
from graph_steps import STEPS
from random_writes import Call, Writes, check_writes


@pytest.mark.parametrize("seed", range(40))
def test_fused_and_unfused_results_are_those_of_numpy(seed):
    check_seed(seed)


def test_a_write_that_is_repeated_after_an_error_is_noticed():
    program = Writes(
        "numpy", ("a0[0] += 1", "v1 = a0[i]"), (Call(((4,), (4,)), "int32", 0, 0, "i"),)
    )

    def twice(*arguments):
        with contextlib.suppress(IndexError):
            program.function()(*arguments)
        return program.function()(*arguments)

    assert check_writes(program, program.function()) == 1
    with pytest.raises(AssertionError, match="Not equal"):
        check_writes(program, twice)


def call_in_numpy(program):
    scope, arguments = dict(NAMES), [argument.make() for argument in program.arguments.values()]
    exec(program.source, scope)
    return scope["program"](*arguments), arguments


def test_one_element_off_by_a_hundredth_is_noticed():
    missed = compared = 0
    for seed in range(200):
        reference = Reference(draw_program(random.Random(seed), STEPS))
        results, arguments = call_in_numpy(reference.program)
        reference.check(results, arguments)
        if not results:
            continue
        results[-1] = spoilt = np.array(results[-1])
        if spoilt.dtype.kind == "f":
            spoilt.flat[-1] += 0.01 * max(np.abs(spoilt).max(), 1)
        else:
            spoilt.flat[-1] = not spoilt.flat[-1]
        compared += 1
        try:
            reference.check(results, arguments)
            missed += 1
        except AssertionError:
            pass
    assert compared > 150
    assert missed <= 2


def test_a_stray_write_to_an_argument_is_noticed():
    (reference, *_), _ = draw_case(0)
    results, arguments = call_in_numpy(reference.program)
    spoilt = [np.ones_like(argument.base) for argument in arguments]
    with pytest.raises(AssertionError, match=r"argument x\d+ is wrong"):
        reference.check(results, spoilt)


def test_a_reproducer_is_a_script_that_calls_the_program():
    scope = {}
    exec(seed_reproducer(0), scope)
    calls, _ = draw_case(0)
    assert len(scope["results"]) == len(calls[-1].program.outputs)


def die_at_one_and_fail_at_two(seed):
    if seed == 1:
        os._exit(3)
    assert seed != 2


def test_the_long_run_outlives_a_worker():
    found = dict(outcomes(range(4), 1, die_at_one_and_fail_at_two))
    assert (found[0], found[3]) == (None, None)
    assert found[1].startswith("died with status 3")
    assert "def program(" in found[1]
    assert "AssertionError" in found[2]
