"""Exported models: writing the file, checking it, and running what it holds."""
