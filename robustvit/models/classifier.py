"""A network together with everything needed to use it correctly."""

import hashlib
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustvit.data.preprocessing import Preprocessing
from robustvit.settings import build


class Classifier(nn.Module):
    """Maps [0,1] images to logits. `classes` names the outputs, and is empty until known."""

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
        return f"{self.name}: {self.description}; {self.preprocessing}."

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
        )
        fields = {key: getattr(self, key) for key in kept} | changes
        return Classifier(preprocessing=adjusted(self.preprocessing, preprocessing), **fields)

    def weights_hash(self) -> str:
        total = hashlib.sha256(self.code_hash.encode())
        for key, value in self.network.state_dict().items():
            if isinstance(value, Tensor):
                total.update(f"{key}{tuple(value.shape)}".encode())
                total.update(value.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return total.hexdigest()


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
