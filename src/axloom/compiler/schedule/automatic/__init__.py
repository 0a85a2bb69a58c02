"""The automatic scheduler for memory-bound kernels, and the parts that other schedulers share."""
