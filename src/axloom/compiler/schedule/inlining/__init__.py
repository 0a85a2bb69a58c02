"""Inlining: how many loops each stage shares with its consumers."""
