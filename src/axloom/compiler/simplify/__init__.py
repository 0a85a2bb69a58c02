"""The passes over a graph that run before fusion."""
