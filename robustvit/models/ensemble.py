"""Several surrogates as one: the mean of their logits, each on its own kind of input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError
from robustvit.models.classifier import Classifier, resized

ENSEMBLE = "ensemble"


class MeanLogits(nn.Module):
    def __init__(self, members: Sequence[Classifier]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.sizes = [member.preprocessing.size for member in members]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.members, self.sizes, strict=True)
        return torch.stack([member(resized(x, size)) for member, size in pairs]).mean(0)


def ensemble_of(members: Sequence[Classifier], target: Preprocessing) -> Classifier:
    if len({member.classes for member in members if member.classes}) > 1:
        raise RobustvitError(
            "an ensemble's surrogates must have the same classes in the same order"
        )
    return Classifier(
        MeanLogits(members),
        target.geometry,
        max((member.classes for member in members), key=len),
        name=ENSEMBLE,
        description="the mean logits of "
        + ", ".join(f"{m.name} ({m.description})" for m in members),
        code_hash="".join(f"{member.code_hash}{member.preprocessing}" for member in members),
    )
