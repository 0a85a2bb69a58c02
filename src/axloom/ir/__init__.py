"""The graph IR. Read `index`, `expr`, `graph` and `axes` first, in that order."""
