"""Random writes through chains of views, for the NumPy and the PyTorch fuzzer.

A program is called several times: at other sizes, and with an index, a divisor or a matrix that
makes some line fail. Each call must return what the framework does or raise as it does, leave the
same in its arguments, and store to no element that the framework does not.
"""

import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
from written_pages import Watched

from axloom.errors import CompilerFailureWarning

# A and B are arrays, S a slice, K an integer, and N a small constant.
# The argument `i` has no repeats, `j` has some, and `m` is a modulus that keeps an index small.
COMMON = {
    "views": """
        A[S] A[S] A[S,S] A[...,S] A[K] A[K] A[...,K] A[:,K] A[None] A.swapaxes(0,-1) A.reshape(-1)
        A.reshape(-1,2) A.reshape(2,-1) A.reshape(A.shape[0],-1) A.squeeze()
    """,
    "values": "A+N A*B A.sum(0) A[i] A[...,j] A//d b[whole(abs(A.reshape(-1)[:2]))%m] copy(A)",
    "writes": """
        A[S]=N A[K]=N A[...,S]+=N A[S,S]*=2 A[K]-=B+0 A[S]=B+0 A[...,K]=B+0 A[K]=A[K]+1 A[i]=N
        A[i]=B+0 A[...,i]+=N A[i,i]=N A[K,i]=B+0 A[A>N]=N A[B>N]=N A+=N A[...]=B+0 A[S]//=d
        A[whole(abs(B.reshape(-1)[:1]))%m]=N
    """,
}
OWN = {
    "numpy": {
        "views": "A[::-1] A[...,::-2] A.T A[i[0]] A[:,j[1]]",
        "values": "np.sort(A) np.partition(A,0)*0+A np.linalg.inv(q).sum()*0+A",
        "writes": """
            A[1:]=A[:-1] A[S]+=B A[j]=N np.add.at(A,j,N) np.add.at(A,(j,i),1) np.fill_diagonal(A,N)
            np.copyto(A,B+0,where=A>N) np.add(A,B,out=A,where=B>N) np.put_along_axis(A,i[None],N,1)
        """,
    },
    "torch": {
        "views": "A.diagonal() A.diagonal(1) A.unbind(0)[0] A.split(2)[-1] A.narrow(-1,1,1) A.mT",
        "values": "A.sort().values (torch.linalg.inv(q).sum()*0).to(A.dtype)+A",
        "writes": """
            A.index_copy_(0,i,A[:3]+1) A.index_add_(0,j,A[:3]+1) A.index_fill_(-1,i,N) A.zero_()
            A.scatter_(1,i[None],N) A.masked_fill_(B>N,N) A.put_(i,b[:3]) A.fill_diagonal_(N)
            A.index_put_((j,),b[0],accumulate=True) torch.add(B+0,1,out=A[K]) A[S].triu_()
        """,
    },
}
ARGUMENTS = "a0, a1, b, i, j, d, m, q, k"
SPOILERS = {"i": [0, 2, 10**6], "j": [10**6, 1, 1], "d": 0, "m": 10_000, "q": np.zeros((2, 2))}


@dataclass(frozen=True)
class Call:
    shapes: tuple
    dtype: str
    dense: int
    """As for `Watched`."""
    k: int
    spoilt: str = ""
    """The argument that makes a line fail."""

    def arguments(self, framework):
        values = (np.arange(np.prod(s)).reshape(s) * 7 % 23 for s in self.shapes)
        watched = [Watched(v.astype(self.dtype), min(self.dense, v.ndim)) for v in values]
        others = {"b": np.arange(5, 0, -1), "i": [2, 0, 1], "j": [1, 0, 1], "d": 2, "m": 2}
        others |= {"q": np.eye(2)} | ({self.spoilt: SPOILERS[self.spoilt]} if self.spoilt else {})
        types = {"b": self.dtype, "d": self.dtype}
        arrays = [w.array for w in watched] + [np.array(v, types.get(n)) for n, v in others.items()]
        if framework == "torch":
            import torch

            arrays = map(torch.from_numpy, arrays)
        return watched, (*arrays, self.k)


@dataclass(frozen=True)
class Writes:
    framework: str
    lines: tuple
    calls: tuple

    @property
    def source(self):
        names = [line.split()[0] for line in self.lines if re.match(r"v\d+ = ", line)]
        lines = [f"def program({ARGUMENTS}):", *self.lines, f"return [{', '.join(names)}]"]
        return "\n    ".join(lines)

    def function(self):
        scope = {"np": np, "copy": np.copy, "whole": lambda x: x.astype(int)}
        if self.framework == "torch":
            import torch

            scope = {"torch": torch, "copy": torch.clone, "whole": lambda x: x.long()}
        exec(self.source, scope)
        return scope["program"]

    def __str__(self):
        return "\n".join([self.source, *map(repr, self.calls)])


def draw_writes(seed, framework):
    rng = random.Random(f"writes {seed}")
    dtype = rng.choice(["float32", "float32", "float64", "int64", "int32", "int16"])
    ranks, dense = rng.choices([1, 2, 2, 3], k=2), rng.choice([0, 0, 1, 1, 3])

    is_large = dense and seed % 8 == 3

    def call(spoilt=""):
        last = rng.choice([4, 6, 6, 20, 70] if dense else [4, 6])
        shapes = tuple((*rng.choices([3, 4, 6], k=rank - 1), last) for rank in ranks)
        if is_large:  # Enough to be shared among threads.
            shapes = tuple((*shape[:-2], 130, 514)[-len(shape) :] for shape in shapes)
        return Call(shapes, dtype, dense, rng.randint(-2, 2), spoilt)

    def piece(match):
        if match[0] == "S":
            bounds = rng.choices(["", "", "", "1", "-1", "2", "-3", "9", "k"], k=2)
            return ":".join([*bounds, rng.choice(["", "", "2", "3"])])
        choices = {"K": ["0", "1", "-1", "k"], "N": list("1358"), "B": [*names, "b"]}
        return first if match[0] == "A" else rng.choice(choices[match[0]])

    example, lines, names, views = call(), [], ["a0", "a1"], ["a0", "a1"]
    wanted = rng.randint(2, 9)
    while len(lines) < wanted:
        (kind,) = rng.choices(["views", "values", "writes"], [3, 2, 5])
        first = rng.choice(views + views[-1:] * 2 if rng.random() < 0.85 else names)
        template = rng.choice((COMMON[kind] + " " + OWN[framework][kind]).split())
        text, name = re.sub(r"\b[ABSKN]\b", piece, template), f"v{len(lines)}"
        line = text if kind == "writes" else f"{name} = {text}"
        if isinstance(
            _outcome(Writes(framework, (*lines, line), ()).function(), example, framework)[0], list
        ):
            lines.append(line)
            names += [name] * (kind != "writes")
            views += [name] * (kind == "views" and first in views)
    used = [name for name in SPOILERS if re.search(rf"\b{name}\b", " ".join(lines))]
    spoilt = [
        Call(**vars(example) | {"spoilt": name}) for name in rng.sample(used, min(len(used), 2))
    ]
    others = [call() for _ in range(rng.choice([0, 0, 1, 2]))]
    return Writes(framework, tuple(lines), (example, *spoilt, *others))


def check_writes(program, compiled):
    """Returns how many of the calls failed, as they should have."""
    function, failures = program.function(), 0
    for call in program.calls:
        expected, theirs = _outcome(function, call, program.framework)
        if isinstance(expected, Exception) and not call.spoilt:
            continue  # The program does not fit these sizes.
        actual, ours = _outcome(compiled, call, program.framework)
        try:
            _compare(actual, ours, expected, theirs)
        except AssertionError as error:
            error.add_note(f"in {call} of\n{program}")
            raise
        failures += isinstance(expected, Exception)
    return failures


def _compare(actual, ours, expected, theirs):
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), f"{actual!r} in place of {expected!r}"
    elif isinstance(actual, Exception):
        raise AssertionError("it raised") from actual
    else:
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)
    for own, other in zip(ours, theirs):
        np.testing.assert_allclose(own.array, other.array, rtol=1e-5)
        # A call that fails may have made, and undone, the writes of lines that follow the error.
        stray = own.written() & ~other.written() & (not isinstance(expected, Exception))
        assert not stray.any(), f"it stored to {np.argwhere(stray)[:5].tolist()}"


def _outcome(function, call, framework):
    """The results or the error, and the arguments that it may have written to."""
    watched, arguments = call.arguments(framework)
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", CompilerFailureWarning)
            return [np.asarray(result).copy() for result in function(*arguments)], watched
    except Exception as error:
        return error, watched
