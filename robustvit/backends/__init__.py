"""How a model's pass is computed: the reference, the tuned CPU path, or the CUDA path."""
