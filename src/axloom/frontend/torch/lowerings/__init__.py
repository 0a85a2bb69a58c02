"""ATen operators in terms of `axloom.ops`, by family. Importing a family registers it."""

from . import creation, indexing, layers, pointwise, quantised, reductions, views  # noqa: F401
