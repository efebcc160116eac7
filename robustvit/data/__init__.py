"""Sources of labelled images, label spaces and preprocessing."""
