"""Checks for the known signs of an evaluation that has failed."""
