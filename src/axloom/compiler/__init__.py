"""The passes, from a graph to loop nests. `pipeline` and each target list them in order."""
