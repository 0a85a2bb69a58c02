"""ATen operators as index expressions, one module for each family. Importing one registers it."""

from axloom.frontend.torch.lowerings import (  # noqa: F401
    activations,
    attention,
    contraction,
    convolution,
    creation,
    indexing,
    joining,
    loop_kernels,
    normalisation,
    pointwise,
    pooling,
    random,
    reductions,
    scattering,
    views,
)
from axloom.frontend.torch.lowerings.registry import Site, lowering_of

__all__ = ["Site", "lowering_of"]
