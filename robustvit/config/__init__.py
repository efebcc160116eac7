"""Typed options, suites and recipes, and the parsing that checks them. It needs no torch."""
