"""RayS, an attack that needs only the model's decisions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, State, Stepper
from robustvit.attacks.selection import select
from robustvit.config.fields import Count, PixelDistance
from robustvit.utils.tensors import per_image

# As shares of the distance: how exactly it is searched, and the first try below it.
TOLERANCE, FIRST_SHRINKING = 0.005, 0.02


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class RayS(AnyNorm, Stepper):
    """Keeps a pattern of signs, and the shortest distance at which that pattern fools the model.

    Each query flips one run of the signs. If the image is still fooled at that distance, the flip
    stays and the distance is searched again. The runs halve in length after each sweep.

    Chen and Gu, 2020: https://arxiv.org/abs/2006.12792

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        queries: The number of times that it may run the model on an image.
    """

    name, title = "rays", "RayS"
    takes_sparse_norms = True  # `fast` needs it in every norm
    uses_gradient = False
    ends_at_success = queries_outside_budget = needs_fp32 = True

    eps: PixelDistance
    queries: Count = 10_000

    @property
    def total_steps(self) -> int:
        return self.queries - 1

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return (logits.argmax(1) != state["label"]).float()

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean, zeros = state["clean"], torch.zeros_like(state["step"])
        signs, whole_range = torch.ones_like(clean), zeros + 1.0
        # Distances are the change of one pixel, which ranks patterns alike in every norm.
        return {
            "x": self._point(clean, signs, whole_range),
            "signs": signs,
            "tried_signs": signs,
            "distance": whole_range,
            "tried_distance": whole_range,
            # While the distance is searched: the longest that has failed, and the next try's share.
            "too_short": 0 * whole_range,
            "shrinking": 0 * whole_range,
            "is_searching": zeros.bool(),
            "runs": zeros + 1,
            "run": zeros,
        }

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, was_searching, fooled = state["clean"], state["is_searching"], loss > 0
        values = clean.shape[1:].numel()
        signs = select(fooled, state["tried_signs"], state["signs"])
        distance = torch.where(fooled, state["tried_distance"], state["distance"])
        too_short = torch.where(fooled, state["too_short"], state["tried_distance"]) * was_searching
        # Most flips gain little, so the search starts near the old distance and takes ever longer
        # strides. Only after a failure does it bisect.
        shrinking = torch.where(was_searching, (2 * state["shrinking"]).clamp(max=0.5), 0)
        shrinking = shrinking.clamp(min=FIRST_SHRINKING)
        shorter = torch.where(too_short > 0, (too_short + distance) / 2, distance * (1 - shrinking))
        is_searching = (fooled | was_searching) & (distance - too_short > TOLERANCE * distance)
        budget = self.eps / self.threat.diameter(values)
        tried_distance = torch.where(is_searching, shorter, distance).clamp(min=budget)

        runs, run = state["runs"], state["run"]
        owner = torch.arange(values, device=clean.device) * runs[:, None] // values
        flipped = ((owner == run[:, None]) & ~is_searching[:, None]).view(clean.shape)
        tried_signs = torch.where(flipped, -signs, signs)
        run = run + ~is_searching
        is_swept = run == runs
        return {
            "x": self._point(clean, tried_signs, tried_distance),
            "signs": signs,
            "tried_signs": tried_signs,
            "distance": distance,
            "tried_distance": tried_distance,
            "too_short": too_short * is_searching,
            "shrinking": shrinking,
            "is_searching": is_searching,
            "runs": torch.where(is_swept, torch.where(2 * runs > values, 1, 2 * runs), runs),
            "run": run * ~is_swept,
        }

    def _point(self, clean: Tensor, signs: Tensor, distance: Tensor) -> Tensor:
        return (clean + per_image(distance) * signs).clamp(0, 1)
