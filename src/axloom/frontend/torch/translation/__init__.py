"""From an ATen graph to axloom's, node by node, and how PyTorch calls the result."""
