"""ATen operators in terms of `axloom.ops`, by family. Importing a family registers it."""

from . import (  # noqa: F401
    creation,
    experts,
    indexing,
    layers,
    pointwise,
    quantised,
    reductions,
    resizing,
    sorting,
    views,
)
