"""Read label tables and split lists, and match their classes to a model's outputs."""
