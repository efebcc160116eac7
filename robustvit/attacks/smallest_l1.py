"""The steps with which `smallest` shortens a perturbation in L1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import AnyNorm, State
from robustvit.attacks.phases import Shortening
from robustvit.threats.base import TINY
from robustvit.threats.l1 import shrunk

# At the first step and at the last: the most that a pixel moves, and a share of the radius.
STEP, OVERSHOOT = (0.6, 0.03), (0.02, 0.001)
MAX_SHRINKING, MAX_GROWTH = 0.85, 1.6
MOMENTUM = 0.5
# Only the largest entries take part in the projection, which makes it several times as fast.
MIN_ENTRIES, SHARE_OF_ENTRIES = 256, 1 / 12


@dataclass(frozen=True, kw_only=True)
class SparseRefining(AnyNorm, Shortening):
    """Steps along the whole gradient, and leaves it to the projection to choose the pixels."""

    name, title, takes_sparse_norms = "sparse refining", "Refining", True

    def init(self, state: State, clean_logits: Tensor) -> State:
        start = Shortening.init(self, state, clean_logits)
        return start | {"velocity": torch.zeros_like(start["x"]).flatten(1)}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, x, gradient = (v.flatten(1) for v in (state["clean"], state["x"], gradient))
        change = x - clean
        length = change.abs().sum(1)
        shortest = self.shortest(state, loss, length)
        # The gain of the best pixel that can still move.
        slope = (gradient * (1 - x).sign()).maximum(-gradient * x.sign()).amax(1).clamp(min=TINY)
        wanted = length * (1 + self.annealed(state, *OVERSHOOT)) - loss / slope
        most = torch.where(length > 0, MAX_GROWTH * length, 10)
        radius = wanted.clamp(MAX_SHRINKING * length, most).minimum(shortest)

        velocity = (MOMENTUM * state["velocity"]).addcdiv_(
            gradient, slope[:, None], value=1 - MOMENTUM
        )
        stride = self.annealed(state, *STEP) * radius.clamp(max=1)
        moved = change.addcmul_(stride[:, None], velocity)
        has_room = moved.abs() * (clean + moved).clamp_(0, 1).sub_(clean).sign_().abs_()
        count = min(max(MIN_ENTRIES, int(SHARE_OF_ENTRIES * x.shape[1])), x.shape[1])
        sizes, where = has_room.topk(count, sorted=False)
        sign, origin = moved.gather(1, where).sign(), clean.gather(1, where)
        sizes = shrunk(sizes, (1 - origin).where(sign > 0, origin), radius[:, None], 16)
        x = clean.scatter(1, where, origin.addcmul(sign, sizes).clamp_(0, 1))
        return {"x": x.view(state["x"].shape), "velocity": velocity, "shortest": shortest}
