"""The NumPy front end: `axloom.jit`."""
