"""Each image's sparsest adversarial perturbation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.phases import Phase, Phased, Shortening, spread_over
from robustvit.config.fields import Count
from robustvit.threats.base import TINY
from robustvit.utils.tensors import per_image

# Each phase's smoothing, and the share of the run at which it ends.
PLAN = ((2.0, 0.3), (0.66, 0.8), (0.0, 1.0))
# The count of changed values is approached by the sum of δ² / (δ² + SIGMA).
SIGMA = 0.001
FIRST_THRESHOLD, THRESHOLD_STEP = 0.3, 0.02
# These suit 100 steps better than the authors' usual Adam, whose rate falls to 0.1.
RATE, MOMENTUM, MEMORY, DAMPING = (1.0, 0.5), 0.7, 0.999, 0.1
# On a larger image, as little damping would let one step change thousands of new values.
SMALL_IMAGE_VALUES, DAMPING_POWER = 3 * 32 * 32, 0.4


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class SigmaZero(Phased):
    """σ-zero: Adam on the margin and on a smooth count of the changed values.

    Changes under a threshold are dropped. It rises while the point is misclassified, and falls
    while it is not. The gradients are smoothed at first, as in `smallest`.

    Cinà et al., 2025: https://arxiv.org/abs/2402.01879

    Args:
        steps: The number of passes.
    """

    name, title, norm = "smallest-l0", "σ-zero", "l0"

    steps: Count = 100

    def phases(self, classes: int) -> list[Phase]:
        return list(spread_over(Thinning, max(self.steps, 2), PLAN))


@dataclass(frozen=True, kw_only=True)
class Thinning(Shortening):
    name, title, norm = "thinning", "Thinning", "l0"

    def init(self, state: State, clean_logits: Tensor) -> State:
        start = Shortening.init(self, state, clean_logits)
        sizes = (start["x"] - state["clean"]).abs().flatten(1)
        weakest = sizes.where(sizes > 0, 2).amin(1)
        moments = {name: torch.zeros_like(start["x"]) for name in ("mean", "square")}
        return start | moments | {"threshold": weakest.where(weakest < 2, FIRST_THRESHOLD)}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, change, is_wrong = state["clean"], state["x"] - state["clean"], loss > 0
        shortest = self.shortest(state, loss, self.threat.length(change))
        # The margin pulls until the point is misclassified, and then the count alone does.
        by_count = change / change.square().add_(SIGMA).square_()
        wanted = gradient * per_image(~is_wrong / _largest(gradient))
        wanted = wanted.addcmul_(by_count, per_image(is_wrong / _largest(by_count)), value=-1)

        mean = state["mean"].lerp(wanted, 1 - MOMENTUM)
        square = state["square"].lerp(wanted.square_(), 1 - MEMORY)
        taken, rate = state["step"] + 1, self.annealed(state, *RATE)
        damping = DAMPING * max(clean.shape[1:].numel() / SMALL_IMAGE_VALUES, 1) ** DAMPING_POWER
        spread = (square / per_image(1 - MEMORY**taken)).sqrt_().add_(damping)
        x = state["x"].addcmul(mean / spread, per_image(rate / (1 - MOMENTUM**taken))).clamp_(0, 1)
        x = x.where((x - clean).abs_() >= per_image(state["threshold"]), clean)
        threshold = (state["threshold"] + THRESHOLD_STEP * rate * (2 * is_wrong - 1)).clamp(0, 1)
        return {
            "x": x,
            "mean": mean,
            "square": square,
            "threshold": threshold,
            "shortest": shortest,
        }


def _largest(values: Tensor) -> Tensor:
    return values.abs().flatten(1).amax(1).clamp(min=TINY)
