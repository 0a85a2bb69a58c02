"""Running compiled graphs on the CPU: loaded code, threads and recycled memory."""
