"""Lower bounds on a PyTorch workload's time: its multiply-adds at the peak rate, and its bytes."""

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from axloom.explanation.roofline import cpu_peak

_FEWEST_READINGS = 12
_readings = []


def bounds(code, eager):
    """The seconds that the arithmetic takes at the peak, and a call that moves as many bytes."""
    function = code.function
    if hasattr(function, "bytes_read"):  # Generation reads every weight for each token.
        return 0.0, reading(function.bytes_read)
    arithmetic = contraction_seconds(call := eager.prepare(code))
    if not code.args:  # A training step, whose traffic is not known.
        return arithmetic, None
    # Few rows of an embedding are read.
    layers = function.modules() if isinstance(function, torch.nn.Module) else ()
    weights = {w for m in layers if type(m) is not torch.nn.Embedding for w in m.parameters(False)}
    return arithmetic, copying(sum(x.nbytes for x in (*code.args, *weights, *tree_leaves(call()))))


def contraction_seconds(call):
    """The time for its matmuls, convolutions and attention, at the multiply-add peak."""

    def attention(query, key, value, dropout=0.0, is_causal=False, **_):
        return sdpa_flop_count(query, key, value) // (2 if is_causal else 1)

    def attention_backward(grad, query, key, value, *_, **__):
        return sdpa_backward_flop_count(grad, query, key, value)

    aten = torch.ops.aten
    on_cpu = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
    }
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        call()
    # The peak is the best reading so far: a virtual core can run at half speed for a whole one.
    for _ in range(max(_FEWEST_READINGS - len(_readings), 1)):
        _readings.append(cpu_peak(torch.get_num_threads()))
    return counter.get_total_flops() / max(_readings)


def copying(size):
    """A call that moves `size` bytes: it reads half of them, and writes the other half."""
    source, target = torch.ones(2, max(size // 8, 1))
    return lambda: target.copy_(source)


def reading(size):
    """A call that reads `size` bytes, none of them from a cache if there are many."""
    turns = max(size // (512 << 20), 1)
    source = torch.ones(max(size // turns // 4, 1))
    return lambda: [source.sum() for _ in range(turns)]
