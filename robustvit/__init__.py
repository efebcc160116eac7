"""Train DeiT and Jigsaw-ViT, and measure image classifiers under adversarial attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustvit.errors import RobustvitError
from robustvit.utils.keywords import naming_keywords

if TYPE_CHECKING:
    from robustvit.evaluation.evaluate import evaluate
    from robustvit.inspection.attention import inspect_attention
    from robustvit.inspection.puzzle import inspect_puzzle
    from robustvit.models.loading import load
    from robustvit.segmentation.evaluation import evaluate_segmenters
    from robustvit.segmentation.training import train_segmenter
    from robustvit.training.train import train

__version__ = "0.6.0"
__all__ = [
    "RobustvitError",
    "evaluate",
    "evaluate_segmenters",
    "inspect_attention",
    "inspect_puzzle",
    "load",
    "train",
    "train_segmenter",
]

# Imported on first use, so that `robustvit --help` does not wait for torch.
_HOMES = {
    "evaluate": "evaluation.evaluate",
    "load": "models.loading",
    "train": "training.train",
    "inspect_attention": "inspection.attention",
    "inspect_puzzle": "inspection.puzzle",
    "train_segmenter": "segmentation.training",
    "evaluate_segmenters": "segmentation.evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robustvit' has no attribute {name!r}")
    function = getattr(import_module(f"robustvit.{_HOMES[name]}"), name)
    return globals().setdefault(name, naming_keywords(function))
