"""`torchvision:NAME` or `torchvision:NAME.WEIGHTS`, for torchvision's pretrained classifiers."""

from typing import Any

from robustvit.config.options import ModelSettings
from robustvit.data.labels.classes import imagenet_classes
from robustvit.models import torchvision_models
from robustvit.models.classifier import Classifier
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource


@SOURCES.register
class TorchvisionModel(ModelSource):
    name = "torchvision model"

    def __init__(self, given: str) -> None:
        super().__init__(given)
        self._weights = torchvision_models.published_weights(given)

    @classmethod
    def claims(cls, given: Any) -> bool:
        return isinstance(given, str) and given.startswith(torchvision_models.PREFIX)

    def load(self, settings: ModelSettings) -> Loaded:
        network = torchvision_models.build(self.given, pretrained=True)
        preprocessing = torchvision_models.preprocessing(self.given)
        description = f"torchvision's {self._weights}"
        return Classifier(
            network, preprocessing, imagenet_classes(), self.title, description
        ), set()
