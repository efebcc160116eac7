"""Loading models, the checkpoint format, and the jigsaw branch."""
