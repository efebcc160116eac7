"""`package.module:function`, for a function that returns an nn.Module."""

import re
from typing import Any

from torch import nn

from robustvit.config.options import ModelSettings
from robustvit.errors import RobustvitError
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource
from robustvit.models.sources.module import from_module
from robustvit.utils.imports import code_hash, import_object, users_code


@SOURCES.register
class ModelFunction(ModelSource):
    name = "function"
    priority = 0  # other sources' prefixes look like a module's name

    def __init__(self, given: str) -> None:
        super().__init__(given)
        self._function = import_object(given)

    @classmethod
    def claims(cls, given: Any) -> bool:
        return isinstance(given, str) and bool(re.fullmatch(r"[\w.]+:\w+", given))

    def load(self, settings: ModelSettings) -> Loaded:
        with users_code(self.given):
            network = self._function()
        if not isinstance(network, nn.Module):
            raise RobustvitError(
                f"{self.given} returned a {type(network).__name__}, not an nn.Module"
            )
        found, applying = from_module(network, self.given, "a function")
        code = code_hash(self.given, [self._function, *map(type, network.modules())])
        return found.variant(name=self.given, code_hash=code), applying
