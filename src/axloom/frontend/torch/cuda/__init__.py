"""PyTorch tensors on a GPU."""
