"""robustvit's own checkpoint format, which docs/formats.md describes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from robustvit.config.preprocessing import Preprocessing
from robustvit.data.copies import RECORD_KEYS
from robustvit.errors import RobustvitError
from robustvit.models.architectures import Architecture
from robustvit.models.classifier import Classifier
from robustvit.models.weights import Weights, load_weights
from robustvit.utils.files import atomic_write

FORMAT_VERSION = 3
# Recipe fields that formats 1 and 2 may lack, with the values that their runs had.
LATER_FIELDS = {
    "noise": None,
    "pooling": "token",
    "min_steps": None,
    "tie_images": 0,
    "max_shift": 0.125,
    "alternate_flips": False,
}


@dataclass
class Checkpoint:
    model: Weights
    architecture: Architecture
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    data: dict[str, Any] | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    jigsaw: Weights | None = None
    ema: Weights | None = None
    training: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        content = {"format": "robustvit", "format_version": FORMAT_VERSION} | vars(self)
        content |= {key: asdict(content[key]) for key in ("architecture", "preprocessing")}  # type: ignore[call-overload]
        # Through memory, because torch's own writer reports a full disk as an internal error.
        torch.save(content, buffer := BytesIO())
        with atomic_write(path) as stream:
            stream.write(buffer.getbuffer())

    @staticmethod
    def describes(content: Mapping[str, Any]) -> bool:
        return isinstance(content.get("format"), str) and content["format"] == "robustvit"

    @classmethod
    def parse(cls, content: Mapping[str, Any], path: Path) -> "Checkpoint":
        if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise RobustvitError(f"{path} has format version {version}; upgrade robustvit")
        try:
            content = _upgraded(content)
            values = {key: content[key] for key in cls.__dataclass_fields__}
            values["architecture"] = Architecture(**values["architecture"])
            values["preprocessing"] = Preprocessing(**values["preprocessing"])
        except (KeyError, TypeError, ValueError) as error:
            raise RobustvitError(f"{path} has a missing or invalid entry: {error}") from error
        return cls(**values)

    def classifier(self, path: Path, ema: bool = False) -> Classifier:
        if not self.classes:
            raise RobustvitError(f"{path} knows only the jigsaw task; fine-tune it with --init")
        if self.architecture.segmenter:
            raise RobustvitError(f"{path} is a segmenter; score it with `robustvit segment eval`")
        return self.restored(path, ema)

    def about_an_unlearnt_head(self, name: str) -> str | None:
        """A warning if the jigsaw head places under twice as many patches as guessing would."""
        if (placed := self.training.get("test", {}).get("jigsaw_accuracy")) is None:
            return None
        chance = self.training["history"][-1]["jigsaw_accuracy_chance"]
        # With very few places, twice chance would be out of reach.
        if placed >= min(2 * chance, (100 + chance) / 2):
            return None
        return (
            f"The jigsaw head of {name} is still near chance: it places {placed:.1f}% of the test "
            f"patches, and guessing places {chance:.1f}%. So this model says little about the task."
        )

    def restored(self, path: Path, ema: bool) -> Classifier:
        if ema and self.ema is None:
            raise RobustvitError(f"{path} has no EMA weights")
        network = self.architecture.build()
        load_weights(network, self.ema if ema and self.ema else self.model, path)
        kind = f"trained {'with' if self.jigsaw else 'without'} the jigsaw branch"
        kind = "under Segmenter's decoder" if self.architecture.segmenter else kind
        if steps := self.training.get("steps"):
            kind += f", in a run of {steps:,} steps"
        return Classifier(
            network,
            self.preprocessing,
            tuple(self.classes),
            name=path.name,
            description=f"{self.architecture.name} {kind}" + (", EMA weights" if ema else ""),
            remarks=tuple(filter(None, [self.about_an_unlearnt_head(path.name)])),
            training_data=self.data,
            training_noise=self.recipe.get("noise"),
            starts_pretrained=bool(self.recipe.get("pretrained")),
            unfinished="resume" in self.training,
        )


def _upgraded(content: Mapping[str, Any]) -> Mapping[str, Any]:
    if content["format_version"] < 3 and content["recipe"]:
        content = {**content, "recipe": LATER_FIELDS | content["recipe"]}
    # Format 1 knew training images by their bytes alone, and a large set's not at all.
    if content["format_version"] < 2 and content["data"] is not None:
        none_known = {key: torch.zeros(0, dtype=torch.int64) for key in RECORD_KEYS}
        content = {**content, "data": none_known | content["data"]}
    return content
