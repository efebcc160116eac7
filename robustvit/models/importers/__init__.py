"""Read the checkpoints that other programs wrote."""
