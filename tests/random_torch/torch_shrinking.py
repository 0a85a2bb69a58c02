"""Making a failing program as small and plain as it can be while it still fails."""

import contextlib
import warnings
from dataclasses import replace

import torch
from torch_inputs import Input
from torch_program import NAMES, VARIABLE, Line, make_arguments

_PLAIN = {"order": (), "step": 1, "gap": 0, "offset": 0, "expanded": (), "requires_grad": False}


def shrink(program, fails, most_attempts=300):
    """`fails` tells whether a program shows the same failure."""
    tried, is_smaller = {str(program)}, True
    while is_smaller:
        is_smaller = False
        for simpler in _SIMPLIFICATIONS:
            candidates = simpler(program)
            while len(tried) <= most_attempts and (candidate := next(candidates, None)):
                candidate = _pruned(candidate)
                if str(candidate) not in tried:
                    tried.add(str(candidate))
                    if fails(candidate):
                        program, candidates, is_smaller = candidate, simpler(candidate), True
    return program


def _pruned(program):
    """Without the lines and inputs that nothing needs."""
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if line.name is None or line.name in needed or "_(" in line.text:
            needed.update(VARIABLE.findall(line.text))
            lines.insert(0, line)
    for name, each in reversed(program.inputs.items()):
        if name in needed and isinstance(each, str):
            needed.update(VARIABLE.findall(each))
    inputs = {name: each for name, each in program.inputs.items() if name in needed}
    return replace(program, lines=tuple(lines), inputs=inputs)


def _plainer_settings(program):
    yield replace(program, resizings=(), dynamic=False, disable=(), target={})
    yield replace(program, resizings=(), dynamic=False)
    for change in program.resizings:
        yield replace(program, resizings=(change,))
    yield replace(program, resizings=())
    yield replace(program, disable=())
    yield replace(program, target={})


def _fewer_results(program):
    for count, line in enumerate(program.lines, 1):
        outputs = (line.name,) if line.name else ()
        yield replace(program, lines=program.lines[:count], outputs=outputs)
    for dropped in program.outputs:
        yield replace(program, outputs=tuple(name for name in program.outputs if name != dropped))


def _fewer_lines(program):
    """A line goes, and its value becomes a new input or one of its operands."""
    values = _values(program)
    for line in reversed(program.lines):
        rest = replace(program, lines=tuple(each for each in program.lines if each is not line))
        if line.name is None:
            yield rest
            continue
        for operand in dict.fromkeys(VARIABLE.findall(line.text)):
            yield _renamed(rest, line.name, operand)
        for kind in ("plain", "special") if line.name in values else ():
            inputs = program.inputs | {line.name: replace(_like(values[line.name]), values=kind)}
            yield replace(rest, inputs=inputs)


def _plainer_inputs(program):
    values = _values(program)
    for name, each in program.inputs.items():
        if isinstance(each, Input):
            changes = [_PLAIN, *({key: value} for key, value in _PLAIN.items())]
            changes += [] if each.below else [{"values": "plain"}, {"dtype": torch.float32}]
            plainer = [replace(each, **change) for change in changes]
        else:
            plainer = [_like(values[name])] if torch.is_tensor(values.get(name)) else []
        for new in plainer:
            yield replace(program, inputs=program.inputs | {name: new})


def _smaller_extents(program):
    tensors = {name: each for name, each in program.inputs.items() if isinstance(each, Input)}
    for old in sorted({n for each in tensors.values() for n in each.shape}, reverse=True):
        for new in sorted(n for n in {1, 2, old // 2, old * 3 // 4, old - 1} if 0 < n < old):
            smaller = {
                name: replace(
                    each,
                    shape=tuple(new if n == old else n for n in each.shape),
                    below=new if each.below == old else each.below,
                )
                for name, each in tensors.items()
            }
            resizings = tuple(
                {new if n == old else n: to for n, to in change.items()}
                for change in program.resizings
            )
            yield replace(program, inputs=program.inputs | smaller, resizings=resizings)


def _renamed(program, old, new):
    def rename(text):
        return VARIABLE.sub(lambda found: new if found[0] == old else found[0], text)

    lines = tuple(Line(line.name, rename(line.text)) for line in program.lines)
    return replace(program, lines=lines, outputs=tuple(map(rename, program.outputs)))


def _like(value):
    return Input(tuple(value.shape), value.dtype, requires_grad=value.requires_grad)


def _values(program):
    scope = NAMES | dict(zip(program.inputs, make_arguments(program.inputs)))
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        for line in program.lines:
            exec(str(line), scope)
    return scope


_SIMPLIFICATIONS = (
    _plainer_settings,
    _fewer_results,
    _fewer_lines,
    _plainer_inputs,
    _smaller_extents,
)
