"""Each target's way from a graph's kernels to something that runs."""
