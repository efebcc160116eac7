"""Carry out one job on one chunk, and turn what it finds into outcomes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.geometry import length
from robustvit.attacks.targeted import TowardGoal
from robustvit.engine.plan import Job, last_age
from robustvit.engine.rows import (
    BAD_OUTPUT,
    FAULTS,
    Found,
    Rows,
    is_correct,
    is_usable,
    regrouped,
)
from robustvit.engine.runner import Runner
from robustvit.engine.scoring import scored
from robustvit.engine.search import is_reduced, search
from robustvit.engine.suite import CLEAN
from robustvit.results.outcomes import Outcomes

PATIENCE_FOR_TRANSFER = 60.0


@dataclass(frozen=True)
class Seen:
    """A chunk as one model sees it. `index` is each row's place in the data."""

    runner: Runner
    rows: Rows
    index: np.ndarray

    def outcomes(
        self, cell: str, row: Tensor, robust: Tensor, fault: Tensor, **more: Tensor
    ) -> Outcomes:
        clean_correct = is_correct(self.rows.logits[row], self.rows.label[row])
        columns = {
            "label": self.rows.label[row],
            "clean_correct": clean_correct,
            "robust": robust & clean_correct & (fault == 0),
            **more,
        }
        arrays = {name: values.cpu().numpy() for name, values in columns.items()}
        arrays["error"] = np.array([text or None for text in FAULTS])[fault.cpu().numpy()]
        return Outcomes(self.runner.model.name, cell, self.index[row.cpu().numpy()], arrays)

    def clean_outcomes(self) -> Outcomes:
        rows = self.rows
        fault = ~is_usable(rows.logits) * BAD_OUTPUT
        return self.outcomes(CLEAN, rows.chosen, rows.correct, fault)


@dataclass(frozen=True)
class Work:
    """`source` is attacked, and `targets` are scored. In a direct job they are the same model."""

    job: Job
    source: Seen
    targets: list[Seen]

    def run(self, chosen: Tensor) -> Iterator[Found]:
        runner, rows = self.source.runner, self.source.rows.only(chosen)
        return self.in_batches(search(self.job.attack, runner, rows, self.job.runs_to_the_end))

    def in_batches(self, stream: Iterable[Found]) -> Iterator[Found]:
        # A direct verdict is final, and a crafted image still has to be scored.
        patience = PATIENCE_FOR_TRANSFER if self.job.runs_to_the_end else 0
        return regrouped(stream, self.source.runner.batch_size, patience)

    def outcomes(self, found: Found) -> list[Outcomes]:
        runner = self.source.runner
        outcomes = list(self._scored(found) if self.job.runs_to_the_end else self._direct(found))
        precision = runner.precision if is_reduced(self.job.attack, runner) else "fp32"
        for batch in outcomes:
            batch.columns["precision"] = np.full(len(found), precision)
        return outcomes

    def _distance(self, found: Found) -> Tensor:
        return length(found.image - self.source.rows.clean[found.row], self.job.attack.norm)

    def _hit(self, found: Found, judge: Runner, logits: Tensor | None = None) -> dict[str, Tensor]:
        """For a targeted attack, whether `judge` gives each image the class that was aimed at."""
        if not isinstance(self.job.attack, TowardGoal):
            return {}
        rows, classes = self.source.rows, self.source.runner.classes
        goal = self.job.attack.goal(rows.label[found.row], rows.key[found.row], len(classes))
        position = {name: at for at, name in enumerate(judge.classes)}
        theirs = goal.new_tensor([position.get(name, at) for at, name in enumerate(classes)])
        logits = judge.verdicts(found.image) if logits is None else logits
        return {"hit": logits.argmax(1) == theirs[goal]}

    def _direct(self, found: Found) -> Iterator[Outcomes]:
        distance = self._distance(found)
        for cell in self.job.cells:
            fooled = found.fooled & (found.age <= last_age(cell))
            unused_passes = (found.age - last_age(cell)).clamp(min=0).long()
            yield self.source.outcomes(
                cell.id,
                found.row,
                ~fooled,
                found.fault,
                distance=torch.where(fooled, distance, torch.nan),
                passes=found.passes - unused_passes,
                **self._hit(found, self.source.runner),
            )

    def _scored(self, found: Found) -> Iterator[Outcomes]:
        distance = self._distance(found)
        for target in self.targets:
            logits = scored(target.runner, target.rows, found, self.job.title)
            fault = torch.where(is_usable(logits), found.fault, BAD_OUTPUT)
            top1 = is_correct(logits, target.rows.label[found.row]) & (fault == 0)
            for cell in self.job.cells:
                yield target.outcomes(
                    cell.id,
                    found.row,
                    top1,
                    fault,
                    top1=top1,
                    distance=distance,
                    passes=found.passes,
                    **self._hit(found, target.runner, logits),
                )
