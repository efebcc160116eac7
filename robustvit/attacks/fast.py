"""The default attack: as strong as AutoAttack, in far fewer passes."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.apgd_l1 import SparseAPGD
from robustvit.attacks.base import ATTACKS, AnyNorm, State
from robustvit.attacks.fast_trials import ALL_CLASSES, Ascent, GatedSquare
from robustvit.attacks.losses import logit_of, margin, without
from robustvit.attacks.multi_round import (
    GradientSource,
    MultiRound,
    Round,
    RoundContext,
    Rounds,
    Route,
)
from robustvit.attacks.rays import RayS
from robustvit.config.fields import Count, PixelDistance

# Trials at once, in pixels. Each keeps its best point between the phases of an attempt.
MAX_VALUES = 1 << 27
# The two widths over which gradients are smoothed.
WIDE, NARROW = 1.2, 0.4
# Square goes on only where it does as well as the gradients: see `GatedSquare`. On a model with
# masked gradients it gets more queries in which to show that.
QUERY_GATES = (
    (16, -1, 0.5),
    (100, 0.25, 0.9),
    (300, 0.5, 1),
    (1000, 0.7, 1.01),
    (2500, 0.85, 1.01),
)
LENIENT_QUERY_GATES = ((200, 0.05, 0.7), (1000, 0.3, 0.9), (2500, 0.6, 1))
Climb = Generator[Round, tuple[Tensor, Tensor], Tensor]


class Phase(NamedTuple):
    smoothing: float
    steps: int
    # As shares of the budget.
    first_step: float
    last_step: float


class Attempt(NamedTuple):
    """One try at a class, in phases. Each phase starts at the best point of the one before."""

    # A class gets this attempt if its progress is within `reach` of 1, plus `spreads` times the
    # difference between its earlier attempts. Where those agree, more would find nothing new.
    reach: float
    spreads: float
    phases: tuple[Phase, ...]
    # From random points, all at once. With 0 it starts at the clean image.
    restarts: int = 0

    @property
    def converges(self) -> bool:
        return len(self.phases) > 1


def _exact(steps: int, first_step: float) -> tuple[Phase, ...]:
    return (Phase(0, steps, first_step, 0),)


def _annealed(steps: int, coarse: float, fine: float) -> tuple[Phase, ...]:
    third = max(steps // 3, 1)
    return Phase(coarse, third, 2, 0.7), Phase(fine, third, 1, 0.3), Phase(0, third, 0.4, 0)


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class Fast(AnyNorm, MultiRound):
    """Spends each image's passes on the target classes toward which it makes progress.

    Progress is the share of a class's clean logit deficit that has been closed, so 1 is a mistake.
    Every likely class gets a few steps, and only those that come near get longer attempts. Many
    attempts begin on smoothed gradients, which cross the flat stretches that adversarial training
    leaves, and end on exact ones. The loss is that of the Minimum-Margin attack.

    Gao et al., 2022: https://arxiv.org/abs/2206.07314

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The length of the first restarts.
        later_steps: The length of the last restarts.
        rivals: How many of the likeliest wrong classes it aims at.
        queries: The most queries that Square or RayS may make after the gradient steps.
    """

    name, title, version = "fast", "Fast", 2
    is_adaptive = is_fallback = is_scale_invariant = shares_budgets = takes_sparse_norms = True

    eps: PixelDistance
    steps: Count = 24
    later_steps: Count = 60
    rivals: Count = 9
    queries: Count = 5000

    def attempts(self) -> Iterator[Attempt]:
        # Exact and smoothed attempts alternate, so that either kind can bring a class near.
        yield Attempt(math.inf, 0, _exact(1, 2))
        yield Attempt(math.inf, 0, (Phase(WIDE, 2, 1.3, 0),))
        yield Attempt(0.58, 0, (Phase(WIDE, 4, 1, 0.5), Phase(NARROW, 4, 0.6, 0)))
        yield Attempt(0.25, 0, _exact(8, 1))
        yield Attempt(0.25, 1, _annealed(self.steps, WIDE, NARROW), restarts=1)
        yield Attempt(0.08, 2, _annealed(self.steps, 2 * WIDE, 2 * NARROW), restarts=1)
        yield Attempt(0.06, 0.5, _exact(self.steps, 2), restarts=2)
        yield Attempt(0.04, 1.2, _annealed(self.later_steps, WIDE, NARROW), restarts=2)
        yield Attempt(0.01, 0.5, _annealed(self.later_steps, 1.4 * WIDE, NARROW), restarts=6)

    def passes(self, undefended: bool) -> tuple[float, float]:
        return (1, 2) if undefended else (60, 100)

    def rounds(self, context: RoundContext) -> Rounds:
        progress = torch.zeros_like(context.label, dtype=torch.float32)
        for source in context.sources:
            progress = progress.maximum((yield from self._climb(context, source)))
            # In L1 the attempts above converge too slowly for their progress to rule an image out.
            for smoothing in (WIDE, NARROW, 0) if self.threat.is_sparse else ():
                sparse = SparseAPGD(eps=self.eps, steps=2 * self.later_steps, widened=True)
                yield Round(sparse, context.remaining.nonzero()[:, 0], Route(source, smoothing), {})
        # Each query of a random model takes many draws.
        if context.has_scores and (context.masks_gradient or not context.is_random):
            image, route = context.remaining.nonzero()[:, 0], Route()
            deficit = _deficit(context.clean_scores(route), context.label)
            gates = LENIENT_QUERY_GATES if context.masks_gradient else QUERY_GATES
            square = GatedSquare(
                eps=self.eps,
                norm=self.norm,
                queries=self.queries,
                gates=gates if context.sources else (),
            )
            inputs = {"deficit": deficit[image], "progress": progress[image]}
            yield Round(square, image, route, inputs)
        if not (context.has_scores and context.sources):
            rays = RayS(eps=self.eps, norm=self.norm, queries=self.queries)
            yield Round(rays, context.remaining.nonzero()[:, 0], Route(), {})

    def _climb(self, context: RoundContext, source: GradientSource) -> Climb:
        """All attempts on one source of gradients. Returns each image's progress."""
        label, scores = context.label, context.clean_scores(Route(source))
        # This one attempt, toward the nearest class, is all that an undefended model needs.
        image, overall = context.remaining.nonzero()[:, 0], torch.zeros_like(scores[:, 0])
        lead = yield from self._attempt(Attempt(math.inf, 0, _exact(4, 1)), source, image, {})
        overall[image] = 1 + lead / _deficit(scores, label)[image]

        top, targets = without(scores, label).topk(min(self.rivals, scores.shape[1] - 1), dim=1)
        if scores.shape[1] > self.rivals + 1:  # one more trial stands for all classes together
            top = torch.cat([top, top[:, :1]], 1)
            targets = F.pad(targets, (0, 1), value=ALL_CLASSES)
        deficit = (logit_of(scores, label)[:, None] - top).clamp(min=1e-30)
        progress, lowest = torch.zeros_like(deficit), torch.full_like(deficit, torch.inf)
        for attempt in self.attempts():
            spread = (progress - lowest).clamp(min=0)
            is_near = 1 - progress <= attempt.reach + attempt.spreads * spread
            # A model rules a class out by a logit of -inf.
            chosen = is_near & context.remaining[:, None] & deficit.isfinite()
            copies = torch.arange(max(attempt.restarts, 1), device=label.device)
            # All of an image's trials go together, so no other image can change them.
            part = chosen.sum(1).cumsum(0) * len(copies) * context.values // MAX_VALUES
            for number in part[chosen.any(1)].unique():
                image, rank = (chosen & (part == number)[:, None]).nonzero().unbind(1)
                target = targets[image, rank].repeat(len(copies))
                salt = target + (copies << 32).repeat_interleave(len(image))
                inputs = {"target": target, "salt": salt}
                lead = yield from self._attempt(attempt, source, image.repeat(len(copies)), inputs)
                reached = 1 + lead.view(len(copies), -1) / deficit[image, rank]
                progress[image, rank] = progress[image, rank].maximum(reached.amax(0))
                if attempt.converges:
                    lowest[image, rank] = lowest[image, rank].minimum(reached.amax(0))
        return overall.maximum(progress.amax(1))

    def _attempt(
        self, attempt: Attempt, source: GradientSource, image: Tensor, inputs: State
    ) -> Climb:
        """Returns each trial's highest lead."""
        best = torch.full(image.shape, -torch.inf, device=image.device)
        for phase in attempt.phases:
            ascent = Ascent(
                eps=self.eps,
                norm=self.norm,
                steps=phase.steps,
                first_step=float(phase.first_step),
                last_step=float(phase.last_step),
                random_start=attempt.restarts > 0,
            )
            lead, point = yield Round(ascent, image, Route(source, phase.smoothing), inputs)
            best, inputs = best.maximum(lead), inputs | {"start": point}
        return best


def _deficit(scores: Tensor, label: Tensor) -> Tensor:
    """How far the nearest wrong class is behind."""
    return (-margin(scores, label)).clamp(min=1e-30)
