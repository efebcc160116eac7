"""Let pyautoattack's L2 Square run on images of any shape."""

from copy import copy

import torch.nn.functional as F
from pyautoattack.square import SquareAttack
from torch import Tensor

TILES_DOWN = 5


def for_any_shape(square: SquareAttack) -> SquareAttack:
    """Its first point is a grid of tiles, which overruns many shapes, 24×32 and 14×14 among them.

    There it works on an image with up to four more rows, which the model is never shown.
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
