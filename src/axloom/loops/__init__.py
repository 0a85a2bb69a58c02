"""The loop IR, its lowering from a schedule, and the passes over it."""
