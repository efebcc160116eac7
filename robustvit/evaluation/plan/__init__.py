"""Turn suites into cells, and cells into the fewest jobs that give their outcomes."""
