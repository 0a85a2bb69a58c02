"""Changes to Dynamo's graph where AOTAutograd would trace other results than eager gives."""

from __future__ import annotations

from torch.fx import GraphModule

from axloom.frontend.torch.rewrites.diagonals import fill_diagonals_as_views
from axloom.frontend.torch.rewrites.examples import graphs_in
from axloom.frontend.torch.rewrites.foreach import sequence_aliased_updates
from axloom.frontend.torch.rewrites.resizing import resize_as_eager
from axloom.frontend.torch.rewrites.updated_strides import keep_updated_strides


def correct_for_tracing(module: GraphModule) -> None:
    sequence_aliased_updates(module)
    for each in graphs_in(module):
        fill_diagonals_as_views(each)
        resize_as_eager(each)
        keep_updated_strides(each)
