"""Running compiled graphs on a GPU."""
