"""Reports of what the compiler did."""
