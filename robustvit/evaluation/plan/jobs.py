"""Turn cells into jobs, sharing the work that is provably the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from robustvit.attacks.base import Attack, Stepper, WholeBatch
from robustvit.attacks.measures import ImageChange, Measure
from robustvit.attacks.multi_round import MultiRound
from robustvit.attacks.phases import Phased
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.cells import Cell

# On an undefended model, how many gradient steps an image lasts, and what share of its queries.
# Only time estimates use these.
TYPICAL_STEPS, TYPICAL_SHARE_OF_QUERIES = 2, 0.45
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job:
    """One run of an attack on `source`, which gives the outcomes of `cells` for `targets`.

    The source is the one target itself, or a surrogate that several targets share. Cells with fewer
    steps read their outcomes off the run's beginning.
    """

    cells: tuple[Cell, ...]
    source: PreparedModel
    targets: tuple[PreparedModel, ...]

    @cached_property
    def attack(self) -> Attack:
        """The longest of its cells' attacks."""
        attacks = (cell.attack for cell in self.cells)
        return max(attacks, key=lambda attack: (attack.iterations or 0, attack.budget or 0))

    @property
    def attacks(self) -> list[Attack]:
        """What runs in turn: one attack, or one for each budget if they share their successes."""
        if not self.attack.shares_budgets:
            return [self.attack]
        return sorted({cell.attack for cell in self.cells}, key=lambda attack: attack.budget or 0)

    @property
    def title(self) -> str:
        return ", ".join(cell.id for cell in self.cells)

    @property
    def is_transfer(self) -> bool:
        return self.cells[0].surrogate is not None

    @property
    def runs_to_the_end(self) -> bool:
        return self.cells[0].runs_to_the_end

    @property
    def starts_clean(self) -> bool:
        return self.attack.starts_clean and self.attack.budget != 0

    @cached_property
    def cost(self) -> float:
        """Of a typical image, in forward passes."""
        forward, gradient = self.passes(typical=True)
        return forward + 2 * gradient

    def passes(self, typical: bool) -> np.ndarray:
        """Forward and gradient passes for one image: typically, or if it is never fooled."""
        stages = self.attack.stages(len(self.source.classes))
        return np.sum([self._passes(s, typical) for s in (stages[:1] if typical else stages)], 0)

    def _passes(self, stage: Attack, typical: bool) -> Sequence[float]:
        if isinstance(stage, Measure):
            return stage.typical_passes * len(self.targets), 0
        if isinstance(stage, MultiRound):
            return [
                count * (1 if typical else len(self.attacks)) for count in stage.passes(typical)
            ]
        if isinstance(stage, Phased):
            return 0, stage.iterations or 0
        if isinstance(stage, WholeBatch):
            return stage.max_passes, stage.max_passes
        assert isinstance(stage, Stepper)
        if not stage.uses_gradient:
            return (stage.total_steps + 1) * (TYPICAL_SHARE_OF_QUERIES if typical else 1), 0
        steps = stage.total_steps - stage.starts_clean
        stops_early = not self.runs_to_the_end and not stage.outlasts_success
        return 1, min(steps, TYPICAL_STEPS) if typical and stops_early else steps


def plan_jobs(
    cells: Sequence[Cell],
    targets: Sequence[PreparedModel],
    surrogates: Mapping[str, PreparedModel],
    share_runs: bool,
) -> list[Job]:
    """The jobs that give every target's outcomes in `cells`.

    With `share_runs`, cells that differ only in their steps or budgets may share a job.
    """
    shared = grouped(cells, lambda cell: (cell.surrogate, _run_of(cell, share_runs)))
    changes = [c for c in shared if isinstance(c[0].attack, ImageChange)]
    direct, jobs = [c for c in shared if not c[0].surrogate and c not in changes], []
    for alike in with_same_input(targets):
        jobs += [Job(c, target, (target,)) for target in alike for c in direct]
        jobs += [Job(c, alike[0], alike) for c in changes]
        jobs += [Job(c, surrogates[name], alike) for c in shared if (name := c[0].surrogate)]
    return jobs


def with_same_input(targets: Sequence[PreparedModel]) -> list[tuple[PreparedModel, ...]]:
    """Targets that see the same pixels share the decoding, and the images crafted for transfer."""
    return grouped(targets, lambda target: target.preprocessing.geometry)


def _run_of(cell: Cell, share_runs: bool) -> Attack:
    """Equal for the cells that one run serves."""
    attack = cell.attack
    if not share_runs or cell.runs_to_the_end:
        return attack
    if attack.shares_prefix:
        attack = replace(attack, steps=1)  # type: ignore[call-arg]
    return replace(attack, eps=0.0) if attack.shares_budgets else attack  # type: ignore[call-arg]


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[tuple[T, ...]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(map(tuple, groups.values()))
