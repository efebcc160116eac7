"""Choose between two batches, image by image."""

import torch
from torch import Tensor


def select(rows: Tensor, these: Tensor, others: Tensor) -> Tensor:
    """`these` for the images that the mask `rows` marks, and `others` for the rest."""
    if these.ndim < 4 or not rows.is_cpu or torch.compiler.is_compiling():
        return torch.where(rows.view(-1, *[1] * (these.ndim - 1)), these, others)
    # A CPU copies whole images many times as fast as it chooses pixel by pixel.
    marked = int(rows.sum())
    if 2 * marked > len(rows):
        return select(~rows, others, these)
    index = rows.nonzero()[:, 0]
    return others.index_put((index,), these.index_select(0, index)) if marked else others
