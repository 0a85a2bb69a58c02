"""ATen operators in terms of `axloom.ops`, by family. Importing a family registers it."""

from . import creation, experts, indexing, layers, pointwise, quantised, reductions, sorting, views  # noqa: F401
