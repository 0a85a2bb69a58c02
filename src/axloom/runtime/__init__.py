"""Running compiled graphs: memory, threads and the code cache."""
