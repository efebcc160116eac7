"""What the loop asks of an objective, and the jigsaw loss that they all share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustvit.attacks.randomness import uniform
from robustvit.config.recipe import Recipe
from robustvit.data.image_set import ImageSet
from robustvit.models.jigsaw import JigsawBranch
from robustvit.models.nested import NestedPair
from robustvit.models.timm_internals import BlockRunner, each_through, features
from robustvit.training.initial_model import InitialModel
from robustvit.training.loader import Batch
from robustvit.training.new_weights import xavier
from robustvit.training.ranks import Ranks

# Means over a batch. Accuracies are in percent.
Measures = dict[str, Tensor]


class Objective(nn.Module, ABC):
    # The validation figure by which the checkpoint is chosen.
    chosen_by = "top1"
    validates_first = False
    # `prepare` compares images, so every rank shows it the whole batch, and cuts it up afterwards.
    prepares_whole_batch = False

    def __init__(self, initial: InitialModel, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = initial.model, recipe
        # The trainer puts its back end's in this place.
        self.run_blocks: BlockRunner = each_through
        network = initial.model.network
        self.nets: list[Any] = list(network.nets) if isinstance(network, NestedPair) else [network]
        self.branches: Any = nn.ModuleList()
        for net, inherited in zip(self.nets, initial.jigsaw_heads, strict=True):
            if recipe.has_branch:
                branch = JigsawBranch(net, recipe.loss.mask_ratio, recipe.loss.jigsaw_positions)
                # Another input size has other places, and needs a new head.
                if inherited and len(inherited["4.bias"]) == branch.places:
                    branch.head.load_state_dict(inherited)
                elif recipe.model.weight_init == "xavier":
                    xavier(branch.head)
                self.branches.append(branch)

    def prepare(self, batch: Batch, step_key: int, progress: float) -> tuple[Any, ...]:
        """The arguments of `forward`, `progress` of the way through the run.

        It runs outside DDP and compilation, and trains nothing.
        """
        return (batch,)

    @abstractmethod
    def forward(self, *inputs: Any) -> Measures:
        """The `loss` to minimise, and whatever else is worth plotting."""

    @abstractmethod
    def score(
        self, images: ImageSet, ranks: Ranks, batch_size: int, ema: nn.Module | None = None
    ) -> Measures:
        """Figures for held-out images, which the ranks share out."""

    def tune(self, measures: Measures) -> Measures:
        """A chance to set something by the validation figures, never by the test figures."""
        return measures

    def jigsaw_heads(self) -> nn.Module:
        heads = [branch.head for branch in self.branches]
        return heads[0] if len(heads) == 1 else nn.ModuleList(heads)

    def both_flows(
        self, at: int, x: Tensor, key: Tensor, classify: bool = True
    ) -> tuple[Any, Measures]:
        """Network `at`'s features for its classifier, and its jigsaw figures if it has a branch."""
        net, x = self.nets[at], self.model.normalize(x)
        if not self.branches:
            return features(net, x, self.run_blocks), {}
        branch = self.branches[at]
        draws = uniform(key, torch.full_like(key, 1 << 21), branch.places)
        found, placed, places = branch(net, x, draws, classify, self.run_blocks)
        return found, {
            "jigsaw_loss": F.cross_entropy(placed.flatten(0, 1).float(), places.flatten()),
            "jigsaw_accuracy": percent(placed.argmax(2) == places),
        }

    def with_jigsaw(self, class_loss: Tensor, jigsaw: Measures) -> Measures:
        total = class_loss + self.recipe.loss.eta * jigsaw["jigsaw_loss"] if jigsaw else class_loss
        return {"loss": total, "class_loss": class_loss, **jigsaw}


def percent(hits: Tensor) -> Tensor:
    return 100 * hits.float().mean()
