"""cuDNN's tensor cores want channels last, and it transposes other images on the way in and out.

Here the kernels around a convolution write and read them so, at no cost. Whatever leaves the graph
still gets eager's strides.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from axloom.frontend.torch.aten.layouts import Layout, conformer
from axloom.frontend.torch.aten.values import Handover, Values
from axloom.frontend.torch.cuda.library import CONVOLVES
from axloom.ir.builder import GraphBuilder, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, dense_strides
from axloom.ops.scalars import widened

_FEWEST_CHANNELS = 16


class Convolutions:
    def __init__(self, build: GraphBuilder, values: Values) -> None:
        self._build, self._values = build, values
        self._copies: dict[Node, Tensor] = {}

    def fits(self, node: Node) -> bool:
        if node.target is not torch.ops.aten.convolution.default:
            return False
        given = [self._values.of[each] for each in node.args[:3] if isinstance(each, Node)]
        x, weight = given[:2]
        takes_tensor_cores = x.dtype.is_half or x.dtype is DType.FLOAT32
        return (
            takes_tensor_cores
            and all(tensor.dtype is x.dtype and tensor.size != 0 for tensor in given)
            and all(bias.shape == weight.shape[:1] for bias in given[2:])
            and len(x.shape) == len(weight.shape) == 4
            and node.args[6:9:2] == (False, 1)  # Not transposed, and one group.
            and isinstance(channels := weight.shape[0], int)
            and channels >= _FEWEST_CHANNELS
        )

    def lower(self, node: Node) -> Tensor:
        values, handover = self._values, Handover(self._values, is_for_library=True)
        operands = [self._channels_last(cast(Node, operand)) for operand in node.args[:2]]
        arguments = handover.recipe((*operands, None, *node.args[3:]))
        shape, dtype = values.sizes.indices(node.meta["val"].shape), operands[0].dtype
        layout = Layout(shape, dtype, _strides(shape))
        conformed = conformer(layout)

        def call(tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
            return [conformed(torch.convolution(*arguments(tensors, sizes)), sizes)]

        (sums,) = self._build.external(list(handover.slots), [layout], call, CONVOLVES, True)
        if not isinstance(node.args[2], Node):
            return sums
        bias = values.of[node.args[2]]  # Eager adds it in a kernel of its own.
        return self._build.map(shape, lambda i: (widened(sums[i]) + widened(bias[i[1]])).to(dtype))

    def _channels_last(self, node: Node) -> Tensor:
        if node not in self._copies:
            tensor = self._values.of[node]
            wanted = _strides(tensor.shape)
            steps = zip(tensor.shape, wanted, tensor.layout)
            is_so = tensor.strides is not None and all(n == 1 or a == b for n, a, b in steps)
            self._copies[node] = tensor if is_so else self._build.pin(tensor, wanted)
        return self._copies[node]


def _strides(shape: Shape) -> tuple[Index, ...]:
    batch, rows, columns, channel = dense_strides([shape[0], *shape[2:], shape[1]])
    return batch, channel, rows, columns
