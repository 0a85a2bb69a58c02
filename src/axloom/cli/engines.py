"""The engines that `axloom bench` and the benchmarks race: axloom's own, and the peers.

A name that ends in a precision, as `openvino-int8` does, is that engine with rounded layers.
"""

from __future__ import annotations

import copy
import functools
import importlib
import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from axloom import api
from axloom.cli.racing import BoundCall, Engine
from axloom.cli.subjects import Code
from axloom.nesting import leaves
from axloom.options import PRECISIONS

_ONNX = "onnx", "onnxscript"
_onnx_files: weakref.WeakKeyDictionary[Code, str] = weakref.WeakKeyDictionary()


def plain(code: Code, wrap: Callable[[Any], Any] = lambda function: function) -> BoundCall:
    """Each engine gets its own copy of the arguments, since the model may write to them."""
    args, kwargs = copy.deepcopy((code.args, code.kwargs))
    return functools.partial(wrap(code.function), *args, **kwargs)


def compiled(code: Code, backend: Any, **options: Any) -> BoundCall:
    import torch

    from axloom.frontend.torch.backend import compile_graph

    # PyTorch knows the name only if the package is installed.
    backend = compile_graph if backend == "axloom" else backend
    return plain(code, torch.compile(backend=backend, dynamic=False, options=options or None))


def under_autocast(engine: Engine) -> Engine:
    def prepare(code: Code) -> BoundCall:
        autocast = sys.modules["torch"].autocast("cpu", sys.modules["torch"].bfloat16)
        call: BoundCall = autocast(autocast(engine.prepare)(code))
        return call

    return engine._replace(prepare=prepare)


def _onnx_file(code: Code) -> str:
    """Exporting is slow, so the engines share one file, which lasts as long as `code`."""
    import torch

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.training = function, False  # So that the exporter finds the weights.

        def forward(self, *given: Any) -> list[Any]:
            return _tensors(function(*given[:count], **dict(zip(names, given[count:]))))

    function, count, names = code.function, len(code.args), list(code.kwargs)
    if code not in _onnx_files:
        weakref.finalize(code, shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
        path, args = os.path.join(folder, "model.onnx"), (*code.args, *code.kwargs.values())
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(Flat(), args, path, dynamo=True, verbose=False)
        _onnx_files[code] = path
    return _onnx_files[code]


def _tensors(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, sys.modules["torch"].Tensor)]


def _arrays(code: Code) -> list[Any]:
    return [each.detach().numpy() for each in _tensors((*code.args, *code.kwargs.values()))]


def onnxruntime_session(path: str) -> Any:
    runtime = importlib.import_module("onnxruntime")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = sys.modules["torch"].get_num_threads()
    return runtime.InferenceSession(path, settings)


def _onnxruntime(code: Code, quantise: Callable[[Any, str], None] | None = None) -> BoundCall:
    """`quantise` takes the model, and writes the new one to a path."""
    path = _onnx_file(code)
    with tempfile.TemporaryDirectory() as folder:
        if quantise:
            model, path = importlib.import_module("onnx").load(path), f"{folder}/small.onnx"
            quantise(model, path)
        session = onnxruntime_session(path)
    inputs = zip(session.get_inputs(), _arrays(code), strict=True)
    return functools.partial(session.run, None, {each.name: array for each, array in inputs})


def _dynamic_int8(model: Any, path: str) -> None:
    """One scale for each activation tensor. Weights have 7 bits, or AVX2's sums would saturate."""
    del model.graph.value_info[:]  # The quantiser's shape inference disagrees with these.
    importlib.import_module("onnxruntime.quantization").quantize_dynamic(
        model, path, ["MatMul"], per_channel=True, reduce_range=True
    )


def _in_blocks(bits: int, model: Any, path: str) -> None:
    """A scale for each 128 weights and each 128 activations: slower, and far more accurate."""
    tools = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    settings = {"block_size": 128, "is_symmetric": True, "accuracy_level": 4, "bits": bits}
    config = tools.DefaultWeightOnlyQuantConfig(**settings)
    quantiser = tools.MatMulNBitsQuantizer(model, bits=bits, algo_config=config)
    quantiser.process()
    quantiser.model.save_model_to_file(path)


def _without_telemetry(name: str) -> Any:
    """OpenVINO and NNCF report their use over the network, unless this package is missing."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(name)


def openvino_request(
    path: str, floats: str = "f32", change: Callable[[Any], Any] = lambda model: model
) -> Any:
    """Left alone, OpenVINO computes in bfloat16 wherever the CPU has it, so `floats` is named."""
    core = _without_telemetry("openvino").Core()
    core.set_property({"ENABLE_MMAP": False})
    settings = {
        "INFERENCE_PRECISION_HINT": floats,
        "INFERENCE_NUM_THREADS": sys.modules["torch"].get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    return core.compile_model(change(core.read_model(path)), "CPU", settings).create_infer_request()


def _openvino(
    code: Code,
    floats: str = "f32",
    quantise: Callable[[Any, list[Any]], Any] = lambda model, arrays: model,
) -> BoundCall:
    arrays = _arrays(code)
    request = openvino_request(_onnx_file(code), floats, lambda model: quantise(model, arrays))
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


def _calibrated_int8(model: Any, arrays: list[Any]) -> Any:
    """Calibrated on the very arguments that it is timed on, which flatters its error."""
    nncf, kinds = _without_telemetry("nncf"), {each.get_type_name() for each in model.get_ops()}
    attends = kinds & {"Softmax", "ScaledDotProductAttention"}
    kind = nncf.ModelType.TRANSFORMER if attends else None
    return nncf.quantize(model, nncf.Dataset([arrays]), model_type=kind, subset_size=1)


def _int4_weights(model: Any, arrays: list[Any]) -> Any:
    nncf = _without_telemetry("nncf")
    fallback = nncf.GroupSizeFallbackMode.ADJUST
    advanced = nncf.AdvancedCompressionParameters(group_size_fallback_mode=fallback)
    mode = nncf.CompressWeightsMode.INT4_ASYM
    return nncf.compress_weights(model, mode=mode, advanced_parameters=advanced)


def _onnx_engine(prepare: Callable[..., BoundCall], *packages: str, **settings: Any) -> Engine:
    return Engine(functools.partial(prepare, **settings), (*packages, *_ONNX))


def onnxruntime_in_blocks(bits: int) -> Engine:
    return _onnx_engine(_onnxruntime, "onnxruntime", quantise=functools.partial(_in_blocks, bits))


JIT = Engine(functools.partial(plain, wrap=api.jit))
"""It takes NumPy code. The others take PyTorch code."""
OURS = {
    "axloom": Engine(functools.partial(compiled, backend="axloom")),
    "axloom-frozen": Engine(functools.partial(compiled, backend="axloom", freeze=True)),
}
OURS_ROUNDED = {
    f"axloom-{each}": Engine(functools.partial(compiled, backend="axloom", precision=each))
    for each in PRECISIONS[1:]
}
PEERS = {
    "inductor": Engine(functools.partial(compiled, backend="inductor")),
    "onnxruntime": _onnx_engine(_onnxruntime, "onnxruntime"),
    "openvino": _onnx_engine(_openvino, "openvino"),
}
PEERS_ROUNDED = {
    "inductor-bfloat16": under_autocast(PEERS["inductor"]),
    "onnxruntime-int8": _onnx_engine(_onnxruntime, "onnxruntime", quantise=_dynamic_int8),
    "onnxruntime-int4": onnxruntime_in_blocks(4),
    "openvino-bfloat16": _onnx_engine(_openvino, "openvino", floats="bf16"),
    "openvino-int8": _onnx_engine(_openvino, "openvino", "nncf", quantise=_calibrated_int8),
    "openvino-int4": _onnx_engine(_openvino, "openvino", "nncf", quantise=_int4_weights),
}


def nearest(peer: str, precision: str) -> Mapping[str, Engine]:
    """The peer in this precision, or else in the narrowest wider one that it has."""
    for wider in reversed(PRECISIONS[: PRECISIONS.index(precision) + 1]):
        if (name := f"{peer}-{wider}") in PEERS_ROUNDED:
            return {name: PEERS_ROUNDED[name]}
    return {peer: PEERS[peer]}
