"""The kinds of data that `--data` can name. Each has a file of its own."""
