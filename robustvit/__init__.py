"""Train DeiT and Jigsaw-ViT, and measure image classifiers under adversarial attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustvit.errors import RobustvitError

if TYPE_CHECKING:
    from robustvit.evaluation.start import evaluate
    from robustvit.models.loading import load
    from robustvit.training.start import train

__version__ = "0.1.0"
__all__ = ["RobustvitError", "evaluate", "load", "train"]

# Imported on first use, so that `robustvit --help` does not wait for torch.
_HOMES = {"evaluate": "evaluation.start", "load": "models.loading", "train": "training.start"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robustvit' has no attribute {name!r}")
    return getattr(import_module(f"robustvit.{_HOMES[name]}"), name)
