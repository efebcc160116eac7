"""Where a model can come from. Each kind has a file of its own."""
