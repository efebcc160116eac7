"""What a source of models provides, and which source a model belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Set
from pathlib import Path
from typing import Any, ClassVar

from robustvit.config.named_models import named_models
from robustvit.config.options import ModelSettings
from robustvit.errors import RobustvitError, suggestion
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.utils.registry import Registry

SOURCES: Registry[type["ModelSource"]] = Registry("robustvit.models.sources")
# A model, and the names of the settings that apply to it.
Loaded = tuple[Classifier, Set[str]]


class ModelSource(ABC):
    """One model that the user has named. Register a subclass with `@SOURCES.register`.

    The constructor should check the name quickly, so that a slip does not wait for downloads.
    """

    name: ClassVar[str]
    # Of several sources that claim a model, the one with the highest priority gets it.
    priority: ClassVar[int] = 1
    # Published ImageNet weights. As a surrogate for other classes, it gets a new head.
    is_published = False

    def __init__(self, given: Any) -> None:
        self.given, self.title = given, str(given)

    @classmethod
    @abstractmethod
    def claims(cls, given: Any) -> bool:
        """Whether `given`, a text or the user's own object, names a model of this kind."""

    @abstractmethod
    def load(self, settings: ModelSettings) -> Loaded:
        """The caller applies the `classes` and preprocessing among the settings that apply."""

    def checkpoint(self, settings: ModelSettings) -> Checkpoint:
        """Its weights and architecture, for a task that takes the network apart."""
        raise RobustvitError(f"{self.title} is a {self.name}; this takes a file or a named model")


def find_source(given: Any) -> ModelSource:
    given = str(given) if isinstance(given, Path) else given
    for kind in sorted(SOURCES.values(), key=lambda kind: -kind.priority):
        if kind.claims(given):
            return kind(given)
    if not isinstance(given, str):
        problem = (
            f"a model is an nn.Module, a function, a path or a name, not a {type(given).__name__}"
        )
        raise RobustvitError(problem)
    if (path := Path(given).expanduser()).is_dir():
        raise RobustvitError(f"{given} is a folder; name the checkpoint inside it")
    if path.suffix or "/" in given:
        is_hub_like = given.count("/") == 1 and not path.parent.is_dir() and not path.suffix
        hint = f"; a model on the hub is hf:{given}" if is_hub_like else ""
        raise RobustvitError(f"{given}: no such file{hint}")
    raise RobustvitError(
        f"{given} is neither a file nor a model; {suggestion(given, named_models())}"
    )
