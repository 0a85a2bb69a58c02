"""The search for a plan: repeated layers, candidates, their costs as tables, and a solver."""
