"""The engines that run PyTorch workloads, and how closely they must agree with eager."""

import contextlib
import io
import os
import tempfile

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count


def compiled(backend, **options):
    return lambda name, f, args: _bind(
        torch.compile(f, backend=backend, dynamic=False, **options), args
    )


def _bind(f, args):
    return lambda: f(*args)


def inductor_frozen(name, f, args):
    """Inductor at its best for inference: weights frozen and prepacked."""
    import torch._inductor.config as config

    call = _bind(
        torch.compile(f, backend="inductor", dynamic=False, options={"cpp_wrapper": True}), args
    )
    with config.patch(freezing=True):
        call()
    return call


def xla(name, f, args):
    import jax
    import kernel_suite_jax

    jitted, arrays = (
        jax.jit(getattr(kernel_suite_jax, name.partition("/")[0])),
        [jax.device_put(a.numpy()) for a in args],
    )
    return lambda: jax.block_until_ready(jitted(*arrays))


def onnxruntime(name, f, args):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(f, args, path, dynamo=True, external_data=False)
        session = ort.InferenceSession(path, options)
    feed = {i.name: a.numpy() for i, a in zip(session.get_inputs(), args)}
    return lambda: session.run(None, feed)


ENGINES = {
    "eager": ("torch", lambda name, f, args: _bind(f, args)),
    "inductor": ("torch", compiled("inductor")),
    "inductor-frozen": ("torch", inductor_frozen),
    "xla": ("jax", xla),
    "onnxruntime": ("onnxruntime", onnxruntime),
    "axloom": ("axloom", compiled("axloom")),
    "axloom-frozen": ("axloom", compiled("axloom", options={"freeze": True})),
}
"""For each, the package that it needs and a function that prepares a call."""


@contextlib.contextmanager
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def reference(f, args):
    return f(*args)


def bounds(f, args):
    """The seconds that its arithmetic takes at the peak, and a call that moves its bytes."""
    from roofline import copying

    # Few rows of an embedding are read.
    layers = f.modules() if isinstance(f, torch.nn.Module) else ()
    weights = {w for m in layers if type(m) is not torch.nn.Embedding for w in m.parameters(False)}
    size = sum(tensor.nbytes for tensor in (*args, *weights, *tree_leaves(f(*args))))
    return contraction_seconds(lambda: f(*args)), copying(size)


def contraction_seconds(call):
    """For its matmuls, convolutions and attention, at the multiply-add peak."""
    from roofline import peak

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
    return counter.get_total_flops() / peak(torch.get_num_threads())


def agrees(got, want):
    """Floats match to 2e-4 of their range, integers but for rare near-ties."""
    if want.dtype.kind != "f":
        return (got != want).mean() < 1e-3
    return np.abs(got - want).max() <= 2e-4 * np.abs(want).max()
