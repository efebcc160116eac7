"""Threat models: what an attacker may change. Each has a file of its own.

Reports read them too, so these files import torch only for type checking and start quickly.
"""
