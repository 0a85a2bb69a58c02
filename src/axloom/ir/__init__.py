"""The graph IR: sizes, index and scalar expressions, operations, and the axis analysis."""
