"""The benchmarks time engines as `axloom bench` does."""

from axloom.cli.turns import time_in_turns, wait_until_idle

__all__ = ["time_in_turns", "wait_until_idle"]
