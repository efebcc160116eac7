"""A network together with everything needed to use it correctly."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustvit.data.label_spaces import Trainer
from robustvit.data.preprocessing import Preprocessing
from robustvit.facts import Fact, Origin, listed
from robustvit.settings import build


class Classifier(nn.Module):
    """Maps [0,1] images to logits. `classes` names the outputs, and is empty until known.

    `origins` says how each setting is known, such as `size`, `mean` or `classes`, unless it was
    read from the model itself. `trainer` is the program that numbered its unnamed classes.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        classes: tuple[str, ...] = (),
        *,
        name: str = "model",
        description: str = "",
        training_data: dict[str, Any] | None = None,
        code_hash: str = "",
        unfinished: bool = False,
        remarks: tuple[str, ...] = (),
        origins: dict[str, Origin] | None = None,
        trainer: Trainer | None = None,
        is_plain_module: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.classes = classes
        self.name = name
        self.description = description
        self.training_data = training_data
        self.code_hash = code_hash
        self.unfinished = unfinished
        self.remarks = remarks
        self.origins = origins or {}
        self.trainer = trainer
        # Given as a module or a function, so that nothing is known of its input.
        self.is_plain_module = is_plain_module
        # Modules that the network calls without having registered them, once a pass has shown them.
        self.hidden_parts: list[nn.Module] = []
        self.preprocessing = preprocessing
        device = device_of(self.network)
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            column = torch.tensor(values, device=device).view(-1, 1, 1)
            self.register_buffer(name, column, persistent=False)

    @property
    def notes(self) -> list[str]:
        return [f"The training of {self.name} is unfinished."] * self.unfinished + [*self.remarks]

    @property
    def account(self) -> str:
        return f"{self.name}: {self.description}; {listed(self.input_facts())}."

    def origin(self, *settings: str) -> Origin:
        """Of several settings together, the least certain."""
        found = {self.origins.get(setting, "read") for setting in settings}
        return "assumed" if "assumed" in found else "stated" if "stated" in found else "read"

    def input_facts(self, fitting: int = 0, total: int | None = None) -> list[Fact]:
        """How a picture becomes its input, if `fitting` of `total` already have the right size."""
        shape, crop, normalisation = self.preprocessing.texts
        if fitting == total:
            resizing = Fact("no resize or crop, since the images have that size", "read")
        else:
            spared = f" except for {fitting:,} images that have that size" if fitting else ""
            resizing = Fact(crop + spared, self.origin("crop_pct"))
        return [
            Fact(shape, self.origin("size")),
            resizing,
            Fact(normalisation, self.origin("mean", "std")),
        ]

    def normalize(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.normalize(x))

    def variant(self, preprocessing: dict[str, Any] | None = None, **changes: Any) -> "Classifier":
        """The same network under other settings. This one is left as it is."""
        kept = (
            "network",
            "classes",
            "name",
            "description",
            "training_data",
            "code_hash",
            "unfinished",
            "remarks",
            "origins",
            "trainer",
            "is_plain_module",
        )
        fields = {key: getattr(self, key) for key in kept} | changes
        return Classifier(preprocessing=adjusted(self.preprocessing, preprocessing), **fields)

    def stating(self, settings: dict[str, Any], origin: Origin = "stated") -> "Classifier":
        """A variant with these fields of its preprocessing, which are known by `origin`."""
        return self.variant(settings, origins=self.origins | with_origin(settings, origin))

    def weights_hash(self, with_code: bool = True) -> str:
        """`with_code` includes the source files of a model that is given as a function."""
        total = hashlib.sha256(self.code_hash.encode() if with_code else b"")
        for key, value in self.network.state_dict().items():
            if isinstance(value, Tensor):
                total.update(f"{key}{tuple(value.shape)}".encode())
                total.update(value.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return total.hexdigest()


def with_origin(settings: Iterable[str], origin: Origin) -> dict[str, Origin]:
    return dict.fromkeys(settings, origin)


def adjusted(preprocessing: Preprocessing, changes: dict[str, Any] | None) -> Preprocessing:
    if not changes:
        return preprocessing
    return build(Preprocessing, asdict(preprocessing) | changes, "preprocessing")


def device_of(module: nn.Module) -> torch.device:
    first = next(chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """A surrogate sees the target's pixels, whatever its own input size."""
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear", antialias=True)
