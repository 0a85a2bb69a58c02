"""Random NumPy programs with random annotations: `simulate` must give NumPy's result.

python tests/random_graphs/sharded_graphs.py FIRST_SEED COUNT [--interpret]
"""

import argparse
import collections
import contextlib
import random
import traceback
from unittest import mock

from graph_drawing import draw_program
from graph_reference import NAMES, Evaluation, Reference, Unsuitable
from graph_steps import STEPS

import axloom
from axloom import pipeline
from axloom.errors import ShardingError
from axloom.ir.interpret import interpret

MESHES = ((2,), (3,), (4,), (5,), (2, 2), (2, 3), (3, 2), (1, 2), (2, 2, 2), (2, 1, 3))


def draw_dims(rng, rank, mesh):
    dims = [None] * rank
    for name in mesh.names:
        if rank and rng.random() < 0.7:
            dims[rng.randrange(rank)] = name
    return tuple(dims)


def regroup(draft, x):
    """Reshapes at random factors, which bury a cut axis inside another."""
    shape, left = [], draft[x].size
    while left > 1 and len(shape) < 3:
        shape.append(
            draft.rng.choice([n for n in range(2, min(left, 64) + 1) if left % n == 0] or [left])
        )
        left //= shape[-1]
    if not shape:
        raise Unsuitable("it has one element")
    return draft.let(f"{x}.copy().reshape({(*shape, left) if left > 1 else (*shape,)})")


def flatten_and_restore(draft, x):
    flat = draft.let(f"{x}.copy().reshape(-1)")
    return draft.let(f"np.maximum({flat}, {flat}[::1]).reshape({draft[x].shape})")


def draw_case(seed):
    rng = random.Random(seed)
    mesh = axloom.Mesh(**dict(zip("abc", rng.choice(MESHES))))
    extra = [regroup, flatten_and_restore] * (len(STEPS) // 12)
    program = draw_program(rng, [*STEPS, *extra])
    values, lines = Evaluation.of(program).values, []
    for line in program.lines:
        lines.append(line.text)
        if line.defines and rng.random() < 0.3:
            dims = draw_dims(rng, values[line.target].ndim, mesh)
            lines.append(f"{line.target} = axloom.shard({line.target}, *{dims})")
    lines.append(f"return [{', '.join(program.outputs)}]")
    source = f"def program({', '.join(program.arguments)}):\n" + "".join(
        f"    {s}\n" for s in lines
    )
    shardings = {
        name: draw_dims(rng, len(argument.shape), mesh)
        for name, argument in program.arguments.items()
        if rng.random() < 0.7
    }
    return program, source, mesh, shardings


def interpreting():
    """Runs each device's graph in the reference interpreter, which is quicker than compiling."""

    def compile_for_device(graph, options, host):
        return lambda inputs, sizes: interpret(graph, inputs, sizes)

    return mock.patch.object(pipeline, "compile_for_device", compile_for_device)


def check_seed(seed):
    """The kinds of the plan's collectives."""
    program, source, mesh, shardings = draw_case(seed)
    scope = dict(NAMES)
    exec(source, scope)
    arguments = [argument.make() for argument in program.arguments.values()]
    try:
        plan = axloom.plan(scope["program"], *arguments, mesh=mesh, shardings=shardings)
        assert str(plan).startswith(str(mesh))
        Reference(program).check(plan.simulate(*arguments), arguments)
    except Exception as error:
        if isinstance(error, ShardingError) and "depends on NumPy's layouts" in str(error):
            return ["refused"]  # By the tracer, as under `jit(strict=True)`.
        error.add_note(f"seed {seed}\n{source}{program.arguments}\n{mesh} {shardings}")
        raise
    return [collective.kind for collective in plan.collectives]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--interpret", action="store_true", help=interpreting.__doc__)
    settings, seen = parser.parse_args(), collections.Counter()
    with interpreting() if settings.interpret else contextlib.nullcontext():
        for seed in range(settings.first, settings.first + settings.count):
            try:
                seen.update(["agreed", *check_seed(seed)])
            except Exception:
                seen["FAILED"] += 1
                traceback.print_exc(limit=-3)
    print(dict(seen))
    raise SystemExit(bool(seen["FAILED"]))


if __name__ == "__main__":
    main()
