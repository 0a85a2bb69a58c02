"""Dividing a training graph into its forward and backward halves."""

from __future__ import annotations

from typing import Any

from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from axloom.frontend.torch.operators.seeds import number_seeds
from axloom.frontend.torch.training.draws import mark_draws, save_draws
from axloom.frontend.torch.training.recomputation import mark_backward, mark_cheap_values
from axloom.frontend.torch.training.snapshots import (
    checkpointed,
    copy_what_may_change,
    recomputed_from,
    saved_in_eager,
    storage_of,
)

_PARAMETERS = "static_lifetime_input_indices"


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    mark_backward(joint.graph)
    kept = saved_in_eager(joint.graph, num_fwd_outputs)
    arguments = joint.graph.find_nodes(op="placeholder")
    # The cut takes parameters to cost nothing, which is untrue of one that would be copied.
    free = [k for k in settings.get(_PARAMETERS) or () if storage_of(arguments[k]) in kept]
    settings[_PARAMETERS] = free
    trusted = {*checkpointed(joint.graph), *(storage_of(arguments[k]) for k in free)}
    number_seeds(joint)
    mark_draws(joint.graph)
    mark_cheap_values(joint.graph)
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings
    )
    save_draws(forward, backward, num_fwd_outputs)
    unchanging = kept - (recomputed_from(backward.graph) - trusted)
    copy_what_may_change(forward, num_fwd_outputs, unchanging)
    return forward, backward
