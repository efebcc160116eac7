"""Shuffle an image's patches, and have a jigsaw head put them back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.jigsaw import JigsawBranch
from robustvit.models.weights import load_weights, under


def rearranged(x: Tensor, order: Tensor, grid: tuple[int, int]) -> Tensor:
    """Place p of each image gets the piece that was at `order[p]`. Places run row by row."""
    cut = x.unflatten(3, (grid[1], -1)).unflatten(2, (grid[0], -1)).permute(0, 2, 4, 1, 3, 5)
    moved = cut.flatten(1, 2)[torch.arange(len(x))[:, None], order]
    return moved.unflatten(1, grid).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)


@dataclass(frozen=True)
class Solved:
    """For each image. `placed` and `guessed` give a place for each piece, in the true order."""

    placed: np.ndarray
    guessed: np.ndarray  # each piece's best place, even if another has it
    # The share of pairs whose true order beats the swapped one.
    pairs: np.ndarray
    neighbours: np.ndarray


class Solver(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        if not checkpoint.jigsaw:
            raise RobustvitError(
                f"{name} has no jigsaw head, so it cannot place patches; "
                "train one with `robustvit train --jigsaw`"
            )
        network, head = checkpoint.architecture.build(), checkpoint.jigsaw
        load_weights(network, checkpoint.model, name)
        remarks = []
        if checkpoint.architecture.nested_pair:
            network, head = network.nets[0], under(head, "0.")
            remarks.append(f"This is the first of the two networks of {name}.")
        with_positions = bool(checkpoint.recipe.get("jigsaw_positions"))
        self.branch = JigsawBranch(network, 0, with_positions)
        load_weights(self.branch.head, head, f"the jigsaw head of {name}")
        self.grid = self.branch.grid
        if any(s % n for s, n in zip(checkpoint.preprocessing.size, self.grid, strict=True)):
            raise RobustvitError(f"the input of {name} does not divide into equal pieces")
        if with_positions or self.branch.is_swin:
            remarks.append(
                f"{name} learnt to place patches while it saw where they lay, so it tends to leave "
                "shuffled ones there. Its training figure is no measure of solving."
            )
        self.model = Classifier(
            network,
            checkpoint.preprocessing,
            name=name,
            description=f"{checkpoint.architecture.name} with its jigsaw head",
            training_data=checkpoint.data,
            unfinished="resume" in checkpoint.training,
            remarks=tuple(remarks),
        )

    @torch.no_grad()
    def solve(self, x: Tensor, order: Tensor) -> Solved:
        """The model and the assignment see only shuffled pieces, so no tie can favour the truth."""
        shuffled = self.model.normalize(rearranged(x, order, self.grid))
        in_turn = torch.arange(self.branch.places, device=x.device).expand(len(x), -1)
        network: Any = self.model.network
        scores = self.branch(network, shuffled, in_turn, classify=False)[1].log_softmax(2).cpu()
        if not scores.isfinite().all():
            raise RobustvitError(f"the jigsaw head of {self.model.name} gives NaN or infinity")
        return judged(scores.double().numpy(), order.cpu().numpy(), self.grid)


def judged(scores: np.ndarray, order: np.ndarray, grid: tuple[int, int]) -> Solved:
    """`scores` is images × shuffled pieces × places, as log-probabilities."""
    placed = np.array([linear_sum_assignment(each, maximize=True)[1] for each in scores])
    image, lies_at = np.arange(len(scores))[:, None], order.argsort(1)
    scores = scores[image, lies_at]
    # How much more a piece likes its own place than another's; a swap costs both pieces that.
    lead = scores.diagonal(axis1=1, axis2=2)[:, :, None] - scores
    prefers_truth = (np.sign(lead + lead.transpose(0, 2, 1)) + 1) / 2  # a tie counts half
    spots = np.indices(grid).reshape(2, -1).T
    distance = np.abs(spots[:, None] - spots[None]).sum(2)
    return Solved(
        placed[image, lies_at],
        scores.argmax(2),
        prefers_truth[:, distance > 0].mean(1),
        prefers_truth[:, distance == 1].mean(1),
    )
