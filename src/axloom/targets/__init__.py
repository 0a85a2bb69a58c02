"""Descriptions of hardware, and code generation for it."""
