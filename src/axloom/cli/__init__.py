"""The `axloom` command."""
