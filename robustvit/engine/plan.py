"""Turn cells into jobs, sharing the work that is provably the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from robustvit.attacks.base import Attack, InRounds, Stage, Stepper, WholeBatch
from robustvit.engine.suite import Cell

# On an undefended model, how many gradient steps an image lasts, and what share of its queries.
# Only time estimates use these.
TYPICAL_STEPS, TYPICAL_SHARE_OF_QUERIES = 2, 0.45


@dataclass(frozen=True)
class Job:
    """One run of one attack. The cells with fewer steps read their verdicts off its beginning.

    If its cells differ in their budgets instead, each runs on what the smaller ones have left.
    """

    attack: Attack
    cells: tuple[Cell, ...]
    surrogate: str | None

    @property
    def title(self) -> str:
        return ", ".join(cell.id for cell in self.cells)

    @property
    def attacks(self) -> list[Attack]:
        if not self.attack.shares_budgets:
            return [self.attack]
        return sorted({cell.attack for cell in self.cells}, key=lambda attack: attack.bound or 0)

    @property
    def starts_clean(self) -> bool:
        return self.attack.starts_clean and self.attack.bound != 0

    @property
    def runs_to_the_end(self) -> bool:
        return self.cells[0].scores_result

    def passes(self, classes: int, typical: bool) -> tuple[float, float]:
        """Forward and gradient passes for one image: if never fooled, or typically."""
        stages = self.attack.stages(classes)
        counts = [
            self._passes(stage, classes, typical) for stage in (stages[:1] if typical else stages)
        ]
        return sum(count[0] for count in counts), sum(count[1] for count in counts)

    def _passes(self, stage: Stage, classes: int, typical: bool) -> tuple[float, float]:
        if isinstance(stage, InRounds):
            forward, gradient = stage.passes(classes, typical)
            budgets = 1 if typical else len(self.attacks)
            return budgets * forward, budgets * gradient
        if isinstance(stage, WholeBatch):
            return stage.most_passes, stage.most_passes
        if not stage.uses_gradient:
            return (stage.last_age + 1) * (TYPICAL_SHARE_OF_QUERIES if typical else 1), 0
        steps = stage.last_age - stage.starts_clean
        stops_early = not self.runs_to_the_end and not stage.outlasts_success
        return 1, min(steps, TYPICAL_STEPS) if typical and stops_early else steps


def plan(cells: Sequence[Cell], nest: bool = True) -> list[Job]:
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        # A cell that is scored on its final image needs its own run.
        same_run = cell.attack
        if nest and not cell.scores_result and cell.attack.nests:
            same_run = replace(same_run, steps=1)  # type: ignore[call-arg]
        if nest and not cell.scores_result and cell.attack.shares_budgets:
            same_run = replace(same_run, eps=0.0)  # type: ignore[call-arg]
        groups.setdefault((cell.surrogate, same_run), []).append(cell)
    jobs = []
    for group in groups.values():
        longest = max(group, key=lambda cell: (cell.attack.effort or 0, cell.attack.bound or 0))
        jobs.append(Job(longest.attack, tuple(group), longest.surrogate))
    return jobs


def last_age(cell: Cell) -> float:
    """The oldest point that counts for this cell."""
    return cell.attack.last_age if isinstance(cell.attack, Stepper) else float("inf")
