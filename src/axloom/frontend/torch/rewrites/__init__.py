"""Operators that become simpler ones before they are lowered."""
