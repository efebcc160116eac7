"""Each image's smallest adversarial perturbation."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, State, Stepper
from robustvit.attacks.losses import logit_of, margin, without
from robustvit.attacks.selection import select
from robustvit.config.fields import Count
from robustvit.utils.tensors import per_image

# Each is a share of the radius, at the first step and at the last.
DIRECTION_STEP, OVERSHOOT = (1.0, 0.02), (0.02, 0.001)
MAX_SHRINKING, MAX_GROWTH = 0.7, 1.5


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class Smallest(AnyNorm, Stepper):
    """A minimum-norm attack in the manner of FMN.

    First, one gradient for each likely class shows whose boundary is nearest. Then the direction
    climbs the margin in ever shorter steps, while the radius takes Newton steps to where the margin
    is zero. The scheduler keeps the shortest point that was misclassified.

    Pintor et al., 2021: https://arxiv.org/abs/2102.12827

    Args:
        norm: The norm in which distances are measured.
        steps: The number of gradients, including those that find the nearest class.
        rivals: How many of the likeliest wrong classes are compared.
    """

    name, title = "smallest", "Smallest perturbation"
    outlasts_success = finds_smallest = needs_fp32 = is_scale_invariant = True

    steps: Count = 100
    rivals: Count = 9

    @property
    def total_steps(self) -> int:
        return self.steps - 1

    def stages(self, classes: int) -> list[Attack]:
        return [replace(self, rivals=max(min(self.rivals, classes - 1, self.steps // 4), 1))]

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean = state["clean"]
        targets = without(clean_logits, state["label"]).topk(self.rivals, dim=1).indices
        radius = clean.new_full((len(clean),), torch.inf)
        return {"x": clean, "nearest": clean, "targets": targets, "radius": radius}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        turn = state["step"].clamp(max=self.rivals - 1)
        target = state["targets"].gather(1, turn[:, None])[:, 0]
        lead = logit_of(logits, target) - logit_of(logits, state["label"])
        return torch.where(state["step"] < self.rivals, lead, margin(logits, state["label"]))

    def improves(self, state: State) -> Tensor:
        now, before = (self.threat.length(state[k] - state["clean"]) for k in ("x", "kept"))
        return ~state["fooled"] | (now < before)

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, step = state["clean"], state["step"]
        crossing, distance = self._linear_crossing(clean, loss, gradient)
        closer = (step < self.rivals) & (distance < state["radius"])
        nearest = select(closer, crossing, state["nearest"])
        x, radius = self._refined(state, loss, gradient)
        is_scouting = step < self.rivals
        scouted = select(step == self.rivals - 1, nearest, clean)
        radius = torch.where(is_scouting, distance.where(closer, state["radius"]), radius)
        return {"x": select(is_scouting, scouted, x), "nearest": nearest, "radius": radius}

    def _slope(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The best direction among the pixels that can still move, and its gain for a unit step."""
        direction = self.threat.ascent_within_range(gradient, x)
        return direction, (gradient * direction).flatten(1).sum(1).clamp(min=1e-30)

    def _linear_crossing(
        self, clean: Tensor, loss: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, widest = clean, self.threat.diameter(clean.shape[1:].numel())
        for _ in range(4):  # pixels that reach 0 or 1 leave more for the others to do
            direction, slope = self._slope(x, gradient)
            lacking = -loss - (gradient * (x - clean)).flatten(1).sum(1)
            x = (x + per_image((lacking / slope).clamp(0, widest)) * direction).clamp(0, 1)
        return x, self.threat.length(x - clean).clamp(min=1e-6)

    def _refined(self, state: State, loss: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        clean, x = state["clean"], state["x"]
        progress = ((state["step"] - self.rivals) / max(self.steps - self.rivals, 1)).clamp(0, 1)
        cooling = (1 + torch.cos(math.pi * progress)) / 2
        stride, overshoot = (
            last + (first - last) * cooling for first, last in (DIRECTION_STEP, OVERSHOOT)
        )
        direction, slope = self._slope(x, gradient)
        before = self.threat.length(x - clean).clamp(min=1e-6)
        ratio = (1 - loss / slope / before + overshoot).clamp(MAX_SHRINKING, MAX_GROWTH)
        radius = before * ratio
        moved = clean + per_image(ratio) * (x - clean) + per_image(stride * radius) * direction
        return self.threat.project(moved, clean, per_image(radius)), radius
