"""PyTorch models on a mesh: planning them, and running them on torch.distributed."""
