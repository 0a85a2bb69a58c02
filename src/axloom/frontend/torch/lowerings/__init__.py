"""ATen operators as index expressions, one module for each family. Importing one registers it."""

from axloom.frontend.torch.lowerings import (  # noqa: F401
    activations,
    attention,
    contraction,
    convolution,
    creation,
    distances,
    embedding_bags,
    grid_sampling,
    indexing,
    joining,
    loop_kernels,
    masking,
    normalisation,
    padding,
    pointwise,
    pooling,
    random,
    reductions,
    scattering,
    sliding,
    views,
)
from axloom.frontend.torch.lowerings.registry import Site, lowering_of

__all__ = ["Site", "lowering_of"]
