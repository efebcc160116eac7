"""Certificates by randomized smoothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from robustvit.attacks.base import ATTACKS
from robustvit.attacks.measures import Certifier, Verdicts
from robustvit.attacks.randomness import key_of
from robustvit.config.fields import Count, PixelDistance, Share, parse_number

USUAL_SIGMA = 0.25
# The radii of a cell that gives none, as multiples of the noise.
USUAL_RADII = (0, 0.5, 1, 1.5, 2)
# Draws come in pieces of this size, so that no batch size changes them.
PIECE = 32
# An image is given up if it had only this chance of doing so badly, were it certifiable.
GIVING_UP = 0.005


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class RandomizedSmoothing(Certifier):
    """Certifies the smoothed model, which gives the class that is likeliest under Gaussian noise.

    If the true class has a probability above Φ(r/σ) under the noise, no perturbation of length r in
    L2 changes the smoothed model's answer. The count is tested whenever the draws have doubled,
    each time at an equal share of `alpha`, so a clear case stops after few draws.

    Cohen et al., 2019: https://arxiv.org/abs/1902.02918

    Args:
        eps: The radius to certify, in L2.
        sigma: The noise's standard deviation, on the [0,1] pixel scale.
        alpha: The largest chance that an image gets a false certificate.
        draws: The most draws for one image.
    """

    name, title, norm = "certify", "Certified", "l2"
    typical_passes = 3000
    method_note = (
        "A certified figure is a lower bound on the robust accuracy of the smoothed model. The "
        "true class's share of the draws is tested by Clopper and Pearson's bound whenever the "
        "draws have doubled, and alpha is divided among those tests."
    )

    eps: PixelDistance
    sigma: PixelDistance = USUAL_SIGMA
    alpha: Share = 0.001
    draws: Count = 100_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.sigma and self.alpha):
            raise ValueError("sigma and alpha must be above 0")
        if self.eps >= (furthest := float(self._radius(self.draws, self.draws))):
            raise ValueError(
                f"{self.draws:,} draws with sigma {self.sigma:g} certify no radius above "
                f"{max(furthest, 0):.3g}; give a smaller eps or a larger sigma"
            )

    @classmethod
    def completed(
        cls, entry: dict[str, Any], stated: float | None, trained: float | None
    ) -> dict[str, Any]:
        sigma = stated or entry.get("sigma") or trained or USUAL_SIGMA
        if "eps" in entry or isinstance(sigma, list):
            return entry | {"sigma": sigma}
        return entry | {
            "sigma": sigma,
            "eps": [times * parse_number(sigma) for times in USUAL_RADII],
        }

    @cached_property
    def looks(self) -> list[int]:
        """The numbers of draws after which the count is tested."""
        doubling = (PIECE << times for times in range(self.draws.bit_length()))
        return [*(count for count in doubling if count < self.draws), self.draws]

    def certify(
        self,
        model: Callable[[Tensor], Tensor],
        x: Tensor,
        label: Tensor,
        key: Tensor,
        radii: Sequence[float],
        batch_size: int,
    ) -> Iterator[Verdicts]:
        seeds = (key_of(own, self.name) for own in key.tolist())
        generators = [torch.Generator(x.device).manual_seed(seed) for seed in seeds]
        right, live, done = np.zeros(len(x), np.int64), np.arange(len(x)), 0
        # For each image and radius: the draws at which it was decided, and how.
        draws, certified = (
            np.zeros((len(x), len(radii)), np.int64),
            np.zeros((len(x), len(radii)), bool),
        )
        for look in self.looks:
            sizes = [min(PIECE, look - start) for start in range(done, look, PIECE)]
            pieces = [(row, size) for row in live.tolist() for size in sizes]
            right += self._count_right(model, x, label, generators, pieces, batch_size)
            proven = self._radius(right, look)[:, None] > radii
            hopeless = (self._best_case(right, look)[:, None] <= radii) | (look == self.draws)
            is_decided = (draws == 0) & (proven | hopeless)
            certified |= is_decided & proven
            draws[is_decided], done = look, look
            leaving, live = live[draws[live].all(1)], live[~draws[live].all(1)]
            if len(leaving):
                parts = (leaving, certified[leaving], draws[leaving])
                yield Verdicts(*(torch.from_numpy(part).to(x.device) for part in parts))
            if not len(live):
                return

    def _count_right(
        self,
        model: Callable[[Tensor], Tensor],
        x: Tensor,
        label: Tensor,
        generators: list[torch.Generator],
        pieces: list[tuple[int, int]],
        batch_size: int,
    ) -> np.ndarray:
        """For each image, in how many of its `pieces`' draws the model is right."""
        right, together = torch.zeros_like(label), max(batch_size // PIECE, 1)
        for start in range(0, len(pieces), together):
            rows, sizes = zip(*pieces[start : start + together], strict=True)
            noisy = x.new_empty(sum(sizes), *x.shape[1:])
            for row, part in zip(rows, noisy.split(sizes), strict=True):
                part.normal_(0, self.sigma, generator=generators[row]).add_(x[row])
            owner = torch.from_numpy(np.repeat(rows, sizes)).to(x.device)
            best, top = model(noisy).max(1)
            right.index_add_(0, owner, ((top == label[owner]) & best.isfinite()).long())
        return right.cpu().numpy()

    def _radius(self, right: Any, count: int) -> np.ndarray:
        """What `right` of `count` draws prove. It is negative if they prove nothing."""
        lowest = special.betaincinv(right, count - right + 1, self.alpha / len(self.looks))
        return self.sigma * special.ndtri(np.nan_to_num(lowest))

    def _best_case(self, right: np.ndarray, count: int) -> np.ndarray:
        """The radius that all the draws would prove, if these have been unlucky."""
        highest = np.nan_to_num(special.betaincinv(right + 1, count - right, 1 - GIVING_UP), nan=1)
        return self._radius(np.ceil(highest * self.draws), self.draws)
