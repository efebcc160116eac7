"""Read images and their labels. `source.py` is the place to start reading."""
