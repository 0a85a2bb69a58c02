"""What a trace records as it runs: nodes, guards, sizes and source lines."""
