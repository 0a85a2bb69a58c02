"""A seed's program of writes through views, under `torch.compile`."""

import traceback
from collections import Counter

import torch
from random_writes import check_writes, draw_writes
from torch._dynamo.exc import TorchRuntimeError
from torch_check import Verdict


def judge_writes(seed, backend="axloom"):
    program = draw_writes(seed, "torch")
    torch.compiler.reset()
    compiled = torch.compile(program.function(), backend=backend, dynamic=seed % 5 == 0 or None)
    try:
        return Verdict(counts=Counter(writers=1, failing_calls=check_writes(program, compiled)))
    except AssertionError as error:
        if isinstance(error.__cause__, TorchRuntimeError):  # Dynamo's, before any back end.
            return Verdict(counts=Counter(set_aside=1))
        return Verdict("writes", traceback.format_exc(limit=-4))
