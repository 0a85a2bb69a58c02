"""The stand-ins for all else that a function reaches: globals, objects and modules."""
