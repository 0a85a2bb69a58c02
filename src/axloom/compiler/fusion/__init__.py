"""Fusion clustering: which operations share a kernel."""
