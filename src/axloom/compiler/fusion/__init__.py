"""Fusion: which operations share a loop nest and a kernel. Start at `clustering.py`."""
