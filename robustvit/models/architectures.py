"""Build networks by name: any of timm's, and two small ones for small images."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import timm
from timm.models.resnet import BasicBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robustvit.config.parsing import check_keys, parse
from robustvit.config.preprocessing import PREPROCESSING_KEYS, Preprocessing
from robustvit.errors import RobustvitError, first_line, suggestion
from robustvit.models import torchvision_models
from robustvit.models.nested import NestedPair
from robustvit.models.segmenter import Segmenter

# A checkpoint chooses these and nothing else: timm has other options that open files.
OPTIONS = (
    *("num_classes", "in_chans", "img_size", "patch_size", "embed_dim", "depth", "num_heads"),
    *("mlp_ratio", "drop_path_rate", "width", "class_token", "global_pool"),
)


class SmallResNet(nn.Module):
    """Three residual stages without ImageNet's stem, which would shrink 8 pixels to 2."""

    def __init__(self, num_classes: int, in_chans: int = 3, width: int = 16) -> None:
        super().__init__()

        def halving(wide: int) -> nn.Module:
            skip = nn.Sequential(
                nn.Conv2d(wide, 2 * wide, 1, 2, bias=False), nn.BatchNorm2d(2 * wide)
            )
            return BasicBlock(wide, 2 * wide, stride=2, downsample=skip)

        stem = nn.Conv2d(in_chans, width, 3, padding=1, bias=False)
        self.stem = nn.Sequential(stem, nn.BatchNorm2d(width), nn.ReLU())
        self.stages = nn.Sequential(BasicBlock(width, width), halving(width), halving(2 * width))
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(x)).mean((2, 3)))

    def get_classifier(self) -> nn.Module:
        return self.head


SMALL_NETWORKS = {"small-vit": VisionTransformer, "small-resnet": SmallResNet}


@dataclass(frozen=True)
class Architecture:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    nested_pair: bool = False
    segmenter: bool = False

    def build(self, pretrained: bool = False) -> Any:
        if self.segmenter:
            encoder = Architecture(self.name, self.options | {"num_classes": 0}).build(pretrained)
            return Segmenter(encoder, self.options["num_classes"])
        if self.nested_pair:
            return NestedPair(self._one(pretrained), self._one(pretrained))
        return self._one(pretrained)

    @property
    def is_torchvisions(self) -> bool:
        return self.name.startswith(torchvision_models.PREFIX)

    @property
    def family(self) -> str:
        """vit, swin or other. It decides which options the network takes."""
        is_in = partial(timm.models.is_model_in_modules, self.name)
        if self.name == "small-vit" or is_in(["vision_transformer", "deit"]):
            return "vit"
        return "swin" if is_in(["swin_transformer"]) else "other"

    def _one(self, pretrained: bool) -> Any:
        check_keys(self.options, OPTIONS, f"architecture {self.name}")
        if self.is_torchvisions:
            return torchvision_models.build(self.name, pretrained, self.options["num_classes"])
        if self.name not in SMALL_NETWORKS:
            _check_timm_name(self.name)
        try:
            if self.name in SMALL_NETWORKS:
                return SMALL_NETWORKS[self.name](**self.options)
            return timm.create_model(self.name, pretrained=pretrained, **self.options)
        except Exception as error:  # the hub client raises many kinds
            doing = "download" if pretrained and not isinstance(error, TypeError) else "build"
            raise RobustvitError(f"cannot {doing} {self.name}: {first_line(error)}") from error


def _check_timm_name(name: str) -> None:
    if not timm.is_model(name):
        begun = timm.list_models(f"{name.replace('-', '_')}*")
        hint = f"did you mean {begun[0]}?" if begun else suggestion(name, timm.list_models())
        if (theirs := torchvision_models.PREFIX + name) in torchvision_models.names():
            hint = f"did you mean {theirs}?"
        raise RobustvitError(f"timm has no model {name}; {hint}")


def timm_preprocessing(name: str) -> Preprocessing:
    _check_timm_name(name)
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise RobustvitError(f"timm has no weights {name}: {first_line(error)}") from error
    if config is None:
        return Preprocessing()
    stated = {key: getattr(config, key) for key in PREPROCESSING_KEYS - {"size", "channels"}}
    channels, *size = config.input_size
    return parse(Preprocessing, stated | {"size": size, "channels": channels}, name)
