"""The run folder: its manifest, its outcomes, and the migrations of both."""
