"""Each image's smallest adversarial perturbation."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, State
from robustvit.attacks.losses import logit_of, margin, without
from robustvit.attacks.phases import Phase, Phased, Shortening, spread_over
from robustvit.attacks.selection import select
from robustvit.attacks.smallest_l1 import SparseRefining
from robustvit.config.fields import Count
from robustvit.threats.base import TINY
from robustvit.utils.tensors import per_image

# Each phase's smoothing, and the share of the run at which it ends.
PLAN = ((1.2, 0.3), (0.4, 0.55), (0.0, 1.0))
# Each is a share of the radius, at the first step and at the last.
DIRECTION_STEP, OVERSHOOT = (0.8, 0.02), (0.02, 0.001)
MAX_SHRINKING, MAX_GROWTH = 0.7, 1.5


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class Smallest(AnyNorm, Phased):
    """A minimum-norm attack in the manner of FMN.

    First, one gradient for each likely class shows whose boundary is nearest. Then the direction
    climbs the margin in ever shorter steps, while the radius takes Newton steps to where the margin
    is zero. The gradients are smoothed at first, since robust models hide their nearest mistakes
    behind flat stretches.

    Pintor et al., 2021: https://arxiv.org/abs/2102.12827

    Args:
        norm: The norm in which distances are measured.
        steps: The number of passes, including those that find the nearest class.
        rivals: How many of the likeliest wrong classes are compared.
    """

    name, title, version = "smallest", "Smallest perturbation", 2
    takes_sparse_norms = True

    steps: Count = 100
    rivals: Count = 9

    def phases(self, classes: int) -> list[Phase]:
        scouted = max(min(self.rivals, classes - 1, self.steps // 4), 1) + 1
        scouting = Phase(Scouting(norm=self.norm, first=0, end=scouted, passes=scouted), 0)
        refining = partial(SparseRefining if self.threat.is_sparse else Refining, norm=self.norm)
        return [scouting, *spread_over(refining, max(self.steps - scouted, 2), PLAN)]


@dataclass(frozen=True, kw_only=True)
class Scouting(AnyNorm, Shortening):
    """Ends at the nearest point at which, to first order, one of the likely classes leads."""

    name, title, takes_sparse_norms = "scouting", "Scouting", True

    def init(self, state: State, clean_logits: Tensor) -> State:
        start = Shortening.init(self, state, clean_logits)
        targets = without(clean_logits, state["label"]).topk(self.total_steps, dim=1).indices
        return start | {"nearest": start["x"], "targets": targets, "radius": start["shortest"]}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        turn = state["step"].clamp(max=self.total_steps - 1)
        target = state["targets"].gather(1, turn[:, None])[:, 0]
        lead = logit_of(logits, target) - logit_of(logits, state["label"])
        return torch.where(state["step"] < self.total_steps, lead, margin(logits, state["label"]))

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean = x = state["clean"]
        widest = self.threat.diameter(clean.shape[1:].numel())
        for _ in range(4):  # pixels that reach 0 or 1 leave more for the others to do
            direction = self.threat.ascent_within_range(gradient, x)
            lacking = -1.001 * loss - _dot(gradient, x - clean)
            length = (lacking / _dot(gradient, direction).clamp(min=TINY)).clamp(0, widest)
            x = x.addcmul(per_image(length), direction).clamp_(0, 1)
        radius = self.threat.length(x - clean)
        is_closer = (radius > 0) & (radius < state["radius"])
        nearest = select(is_closer, x, state["nearest"])
        x = select(state["step"] + 1 == self.total_steps, nearest, clean)
        return {"x": x, "nearest": nearest, "radius": radius.where(is_closer, state["radius"])}


@dataclass(frozen=True, kw_only=True)
class Refining(AnyNorm, Shortening):
    name, title = "refining", "Refining"

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, x = state["clean"], state["x"]
        direction, change = self.threat.ascent_within_range(gradient, x), x - clean
        length, slope = self.threat.length(change), _dot(gradient, direction).clamp(min=TINY)
        shortest, before = self.shortest(state, loss, length), length.clamp(min=1e-6)
        ratio = 1 - loss / slope / before + self.annealed(state, *OVERSHOOT)
        # From the clean image itself, there is no radius yet to keep near.
        growth = torch.where(length > 0, MAX_GROWTH, 1e5)
        radius = (before * ratio.clamp(min=MAX_SHRINKING).minimum(growth)).minimum(shortest)
        stride = self.annealed(state, *DIRECTION_STEP) * radius
        moved = clean.addcmul(per_image(radius / before), change).addcmul_(
            per_image(stride), direction
        )
        x = self.threat.project(moved.clamp_(0, 1), clean, per_image(radius))
        return {"x": x, "shortest": shortest}


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).flatten(1).sum(1)
