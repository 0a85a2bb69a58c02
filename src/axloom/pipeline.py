"""The whole compiler."""
