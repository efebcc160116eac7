"""Lengths, directions and balls in L∞ and L2, for each image of a batch."""

import torch
from torch import Tensor

from robustvit.attacks.randomness import noise_like

# Rounding in `clean + eps` can pass the bound by half a unit of fp32's last place.
LINF_TOLERANCE, L2_TOLERANCE = 2e-7, 1e-4


def per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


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


def length(change: Tensor, norm: str) -> Tensor:
    return change.abs().flatten(1).amax(1) if norm == "linf" else change.flatten(1).norm(dim=1)


def unit(change: Tensor, norm: str) -> Tensor:
    # Scaled first, so that the squares of a tiny gradient do not underflow.
    change = change / per_image(length(change, "linf").clamp(min=1e-30))
    return change / per_image(length(change, norm).clamp(min=1e-30))


def ascent(gradient: Tensor, norm: str) -> Tensor:
    """The step of length 1 that gains most."""
    return gradient.sign() if norm == "linf" else unit(gradient, norm)


def project(x: Tensor, clean: Tensor, eps: float | Tensor, norm: str = "linf") -> Tensor:
    """Into the ball around `clean`, and then into the pixel range."""
    if norm == "linf":
        return torch.clamp(x, clean - eps, clean + eps).clamp(0, 1)
    shrink = (eps / per_image(length(x - clean, norm)).clamp(min=1e-30)).clamp(max=1)
    return (clean + shrink * (x - clean)).clamp(0, 1)


def random_direction(like: Tensor, key: Tensor, step: Tensor, norm: str) -> Tensor:
    noise = noise_like(like, key, step)
    return unit(noise if norm == "linf" else (noise + 2**-24).erfinv(), norm)


def is_within(x: Tensor, clean: Tensor, eps: float, norm: str) -> Tensor:
    slack = LINF_TOLERANCE if norm == "linf" else L2_TOLERANCE * eps
    return length(x - clean, norm) <= eps + slack
