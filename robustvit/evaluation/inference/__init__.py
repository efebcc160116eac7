"""Run a probed model: its classes, back end, precision and batch size."""
