"""Catching the compiler's own bugs: checks of each kernel, recovery and reproducers."""
