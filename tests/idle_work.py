"""Turning off work of Python and PyTorch that costs much time and tests nothing."""

import gc
import logging


def collect_seldom():
    """By default a fifth of the time goes on walking what PyTorch has imported or keeps."""
    gc.set_threshold(100_000, 10, 10)


def skip_dynamos_logs():
    import torch._dynamo

    # It flushes the CPU's caches to time the guards of each graph.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    # pytest gives this log a handler, whereupon PyTorch prints every graph for it.
    logging.getLogger("torch.__trace").addHandler = lambda handler: None
