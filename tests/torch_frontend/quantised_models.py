"""Small models, quantised by torchao in each way that runs on a CPU."""

import functools
import warnings

import torch
from torch import nn


def perceptron(width=64, hidden=128, outputs=48):
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs)).eval()


def convolutions(channels=8, hidden=32):
    first = nn.Conv2d(channels, hidden, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), nn.Conv2d(hidden, 16, 3, stride=2, padding=1)).eval()


def _with_subclasses(name, model, example):
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    dynamic = functools.partial(ao.Int8DynamicActivationInt8WeightConfig, set_inductor_config=False)
    configs = {
        "int8 dynamic": dynamic,
        "int8 dynamic, shifted": lambda: dynamic(act_mapping_type=ao.MappingType.ASYMMETRIC),
        "int8 weights": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int4 weights": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4 convolutions": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8)),
        "int4 packed": lambda: PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False),
        "int4 dynamic": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4),
    }
    ao.quantize_(model, configs[name](), lambda layer, _: isinstance(layer, nn.Linear | nn.Conv2d))
    return model


def _with_pt2e(name, model, example):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_dynamic="dynamic" in name)
    sizes = ({0: torch.export.Dim.AUTO},)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.export.export(model, (example,), dynamic_shapes=sizes)
        observed = prepare_pt2e(traced.module(), x86.X86InductorQuantizer().set_global(config))
        observed(example)
        return convert_pt2e(observed)


def quantised(name, model, example):
    return (_with_pt2e if name.startswith("PT2E") else _with_subclasses)(name, model, example)
