"""AutoAttack's verdict or a lower one, with each image's passes spent where it makes progress.

Progress is the share of a class's clean deficit that an attack has closed, so 1 is a mistake. Every
likely class gets a few steps, and only those that come near get longer runs. Many runs begin on
smoothed gradients, which cross the flat stretches that adversarial training leaves, and end on
exact ones. The loss is Minimum-Margin's (Gao et al., 2022, arXiv:2206.07314).
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.base import AnyNorm, InRounds, Round, Rounds, Route, Scene, State
from robustvit.attacks.losses import logit_of, margin, without
from robustvit.attacks.rays import RayS
from robustvit.attacks.trials import ALL_CLASSES, Ascent, GatedSquare
from robustvit.settings import PixelDistance

# Trials at once, in pixels. Each keeps its best point between the phases of a run.
MAX_VALUES = 1 << 27
# Widths of smoothing.
WIDE, NARROW = 1.2, 0.4
# Square keeps up with the gradients only where they stall. On a model that is known to mislead,
# it gets longer to show that.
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


class Run(NamedTuple):
    """Each phase starts at the best point of the one before."""

    # A class gets this run if its progress is within `reach` of 1, or further by as many `spreads`
    # as its earlier runs differed. Where they agree, more of them would find nothing new.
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


@dataclass(frozen=True, kw_only=True)
class Fast(AnyNorm, InRounds):
    name, title, version = "fast", "Fast", 2
    is_adaptive = shares_budgets = True

    eps: PixelDistance
    steps: int = 24
    later_steps: int = 60
    rivals: int = 9
    queries: int = 5000

    def runs(self) -> Iterator[Run]:
        # Exact and smoothed runs alternate, so that either kind can carry a class past a gate.
        yield Run(math.inf, 0, _exact(1, 2))
        yield Run(math.inf, 0, (Phase(WIDE, 2, 1.3, 0),))
        yield Run(0.58, 0, (Phase(WIDE, 4, 1, 0.5), Phase(NARROW, 4, 0.6, 0)))
        yield Run(0.25, 0, _exact(8, 1))
        yield Run(0.25, 1, _annealed(self.steps, WIDE, NARROW), restarts=1)
        yield Run(0.08, 2, _annealed(self.steps, 2 * WIDE, 2 * NARROW), restarts=1)
        yield Run(0.06, 0.5, _exact(self.steps, 2), restarts=2)
        yield Run(0.04, 1.2, _annealed(self.later_steps, WIDE, NARROW), restarts=2)
        yield Run(0.01, 0.5, _annealed(self.later_steps, 1.4 * WIDE, NARROW), restarts=6)

    def passes(self, classes: int, undefended: bool) -> tuple[float, float]:
        return (1, 2) if undefended else (60, 100)

    def rounds(self, scene: Scene) -> Rounds:
        progress = torch.zeros_like(scene.label, dtype=torch.float32)
        for source in scene.sources:
            progress = progress.maximum((yield from self._climb(scene, source)))
        # Each query of a random model takes many draws.
        if scene.has_scores and (scene.is_misleading or not scene.is_random):
            image, route = scene.standing.nonzero()[:, 0], Route()
            deficit = _deficit(scene.clean_scores(route), scene.label)
            gates = LENIENT_QUERY_GATES if scene.is_misleading else QUERY_GATES
            square = GatedSquare(
                eps=self.eps,
                norm=self.norm,
                queries=self.queries,
                gates=gates if scene.sources else (),
            )
            inputs = {"deficit": deficit[image], "progress": progress[image]}
            yield Round(square, image, route, inputs)
        if not (scene.has_scores and scene.sources):
            rays = RayS(eps=self.eps, norm=self.norm, queries=self.queries)
            yield Round(rays, scene.standing.nonzero()[:, 0], Route(), {})

    def _climb(self, scene: Scene, source: str) -> Climb:
        """All runs on one source of gradients. Returns each image's progress."""
        label, scores = scene.label, scene.clean_scores(Route(source))
        # This one run, toward whichever class is nearest, is all that an undefended model needs.
        image, overall = scene.standing.nonzero()[:, 0], torch.zeros_like(scores[:, 0])
        lead = yield from self._run(Run(math.inf, 0, _exact(4, 1)), source, image, {})
        overall[image] = 1 + lead / _deficit(scores, label)[image]

        top, rivals = without(scores, label).topk(min(self.rivals, scores.shape[1] - 1), dim=1)
        if scores.shape[1] > self.rivals + 1:  # one more trial stands for all classes together
            top, rivals = torch.cat([top, top[:, :1]], 1), F.pad(rivals, (0, 1), value=ALL_CLASSES)
        deficit = (logit_of(scores, label)[:, None] - top).clamp(min=1e-30)
        progress, lowest = torch.zeros_like(deficit), torch.full_like(deficit, torch.inf)
        for run in self.runs():
            spread = (progress - lowest).clamp(min=0)
            is_near = 1 - progress <= run.reach + run.spreads * spread
            # A model rules a class out by a logit of -inf.
            chosen = is_near & scene.standing[:, None] & deficit.isfinite()
            copies = torch.arange(max(run.restarts, 1), device=label.device)
            # All of an image's trials go together, so no other image can change them.
            part = chosen.sum(1).cumsum(0) * len(copies) * scene.values // MAX_VALUES
            for number in part[chosen.any(1)].unique():
                image, rank = (chosen & (part == number)[:, None]).nonzero().unbind(1)
                rival = rivals[image, rank].repeat(len(copies))
                inputs = {
                    "rival": rival,
                    "salt": rival + (copies << 32).repeat_interleave(len(image)),
                }
                lead = yield from self._run(run, source, image.repeat(len(copies)), inputs)
                reached = 1 + lead.view(len(copies), -1) / deficit[image, rank]
                progress[image, rank] = progress[image, rank].maximum(reached.amax(0))
                if run.converges:
                    lowest[image, rank] = lowest[image, rank].minimum(reached.amax(0))
        return overall.maximum(progress.amax(1))

    def _run(self, run: Run, source: str, image: Tensor, inputs: State) -> Climb:
        """Returns each trial's highest lead."""
        best = torch.full(image.shape, -torch.inf, device=image.device)
        for phase in run.phases:
            ascent = Ascent(
                eps=self.eps,
                norm=self.norm,
                steps=phase.steps,
                first_step=float(phase.first_step),
                last_step=float(phase.last_step),
                random_start=run.restarts > 0,
            )
            lead, point = yield Round(ascent, image, Route(source, phase.smoothing), inputs)
            best, inputs = best.maximum(lead), inputs | {"start": point}
        return best


def _deficit(scores: Tensor, label: Tensor) -> Tensor:
    """How far the nearest wrong class is behind."""
    return (-margin(scores, label)).clamp(min=1e-30)
