"""The torch.compile back end."""
