"""A user's schedule: its steps by name, and their replay for each shape."""
