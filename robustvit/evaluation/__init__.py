"""`robustvit.evaluate`: joins data, models, fitted surrogates, the engine and the report."""

from robustvit.evaluation.evaluate import evaluate

__all__ = ["evaluate"]
