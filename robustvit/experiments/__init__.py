"""Train several models, and put them side by side."""
