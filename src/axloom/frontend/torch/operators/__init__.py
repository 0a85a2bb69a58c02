"""The operators and annotations that axloom adds to PyTorch's graphs."""
