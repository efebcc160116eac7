"""Look inside a model: where it attends, and how it solves puzzles."""
