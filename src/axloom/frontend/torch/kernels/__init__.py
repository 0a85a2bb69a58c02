"""Loop kernels on PyTorch tensors, in eager mode and under `torch.compile`."""
