"""The loop IR, and the passes over it."""
