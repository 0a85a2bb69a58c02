"""Dividing a training graph into a forward and a backward pass."""
