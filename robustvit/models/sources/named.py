"""A name from checkpoints.yaml, which stands for a timm model or a file."""

from typing import Any

from robustvit.config.named_models import file_of, named_models
from robustvit.config.options import ModelSettings
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource
from robustvit.models.sources.file import CheckpointFile
from robustvit.models.sources.timm_hub import TimmModel
from robustvit.models.specs import refuse_unused


@SOURCES.register
class NamedModel(ModelSource):
    name, priority = "named model", 3

    def __init__(self, given: str) -> None:
        super().__init__(given)
        self._entry = entry = named_models()[given]
        self.is_published = not entry.file
        self._source = (
            TimmModel(f"timm:{entry.timm}") if entry.timm else CheckpointFile(file_of(given, entry))
        )

    @classmethod
    def claims(cls, given: Any) -> bool:
        return isinstance(given, str) and given in named_models()

    def load(self, settings: ModelSettings) -> Loaded:
        entry, ema = self._entry, {"ema": True} if settings.get("ema") else {}
        found, applying = self._source.load(ema | entry.preprocessing | entry.settings)
        refuse_unused(entry.settings.keys() - applying, self.title)
        return found.stating(entry.preprocessing).variant(name=self.title), applying & {"ema"}

    def checkpoint(self, settings: ModelSettings) -> Checkpoint:
        entry = self._entry
        found = self._source.checkpoint(entry.preprocessing | entry.settings | settings)
        if entry.timm:
            found.preprocessing = found.preprocessing.updated(entry.preprocessing)
        return found
