"""NumPy's functions as graph nodes, by family. Importing a family registers it."""

from . import creation, elementwise, indexing, joining, products, reductions, shapes, sorting  # noqa: F401
