"""ATen graphs: reading their nodes, sizes and layouts, rewriting them, and storing them."""
