"""From a graph and a few annotations, one program for each device of a mesh."""
