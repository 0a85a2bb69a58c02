"""Graph rewrites that come before fusion."""
