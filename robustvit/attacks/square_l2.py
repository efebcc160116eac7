"""L2 Square (Andriushchenko et al., 2020) by the authors' code, on images of any shape."""

from copy import copy
from dataclasses import dataclass

import torch.nn.functional as F
from pyautoattack.square import SquareAttack
from torch import Tensor

from robustvit.attacks.base import AttackedModel, WholeBatch

TILES_DOWN = 5


@dataclass(frozen=True, kw_only=True)
class SquareL2(WholeBatch):
    """The last stage of L2 AutoAttack. It draws one window for a whole batch."""

    norm = "l2"
    uses_gradient = needs_reference = False

    eps: float
    queries: int

    def perturb(self, model: AttackedModel, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        options = {"n_queries": self.queries, "resc_schedule": False, "seed": int(key[0]) % 2**32}
        square = SquareAttack(model, "L2", eps=self.eps, device=x.device, **options)
        return for_any_shape(square).perturb(x, label)


def for_any_shape(square: SquareAttack) -> SquareAttack:
    """Make pyautoattack's L2 Square work on images of any shape.

    Its first point is a grid of tiles, which overruns many shapes, such as 24×32 and 14×14. There
    it is given an image with up to four more rows, which the model is never shown.
    """

    def run(x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        inner, height = copy(square), x.shape[2]
        if square.norm != "L2" or _tiles_fit(*x.shape[2:]):
            return SquareAttack.attack_single_run(inner, x, label)
        inner.predict = lambda padded: square.predict(padded[:, :, :height].contiguous())
        padded = F.pad(x, (0, 0, 0, -height % TILES_DOWN), value=0.5)
        queries, found = SquareAttack.attack_single_run(inner, padded, label)
        return queries, found[:, :, :height].contiguous()

    square.attack_single_run = run
    return square


def _tiles_fit(height: int, width: int) -> bool:
    tile, margin = height // TILES_DOWN, height % TILES_DOWN // 2
    return tile == 1 or (tile > 1 and all(margin <= side % tile for side in (height, width)))
