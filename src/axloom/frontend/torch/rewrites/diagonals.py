"""`x.fill_diagonal_(v)` becomes `x.diagonal().fill_(v)`.

PyTorch would trace it as a window on the storage, at an offset that nothing guards.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import GraphModule


def fill_diagonals_as_views(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in ("fill_diagonal_", Tensor.fill_diagonal_):
            node.op, node.target = "call_function", _fill_diagonal
            module.recompile()


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    diagonal = x
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    if wrap and x.dim() == 2:
        # A tall matrix has further diagonals, with one row left out after each.
        for first in range(x.shape[1] + 1, x.shape[0], x.shape[1] + 1):
            x[first:].diagonal().fill_(fill_value)
    return x
