"""Front ends, which turn users' programs into graphs."""
