"""The schedulers that run when nobody writes a schedule."""
