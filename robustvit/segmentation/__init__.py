"""Semantic segmentation with Segmenter, on the one training loop."""
