"""Reading an ATen graph in the IR's terms: sizes, layouts, views and source lines."""
