"""The stand-ins for arrays and numbers, with their views and memory."""
