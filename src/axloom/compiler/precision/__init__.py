"""The `precision` option: a rewrite of contractions into narrower ones."""
