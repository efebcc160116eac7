"""A checkpoint file: one of ours, or another program's."""

from pathlib import Path
from typing import Any

from robustvit.config.options import ModelOptions, ModelSettings
from robustvit.config.parsing import flat_fields
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.importers.imported import ImportedCheckpoint, import_checkpoint
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource
from robustvit.models.unpickling import read_file


@SOURCES.register
class CheckpointFile(ModelSource):
    name, priority = "file", 2

    def __init__(self, given: str | Path) -> None:
        self.given = Path(given).expanduser()
        self.title = self.given.name

    @classmethod
    def claims(cls, given: Any) -> bool:
        return isinstance(given, str) and Path(given).expanduser().is_file()

    def load(self, settings: ModelSettings) -> Loaded:
        checkpoint = self.checkpoint(settings)
        found = checkpoint.classifier(self.given, bool(settings.get("ema")))
        is_imported = isinstance(checkpoint, ImportedCheckpoint)
        return found, flat_fields(ModelOptions).keys() if is_imported else {"ema"}

    def checkpoint(self, settings: ModelSettings) -> Checkpoint:
        content = read_file(self.given)
        if Checkpoint.describes(content):
            return Checkpoint.parse(content, self.given)
        return import_checkpoint(content, self.given, settings)
