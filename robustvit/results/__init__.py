"""The run folder, and the statistics over it."""
