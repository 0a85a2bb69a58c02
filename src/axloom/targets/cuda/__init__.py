"""CUDA C from loop nests, compiled by NVRTC."""
