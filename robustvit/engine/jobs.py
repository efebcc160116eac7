"""Carry out one job on one chunk, and turn what it finds into outcomes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.base import Attack
from robustvit.attacks.losses import margin
from robustvit.attacks.targeted import TowardGoal
from robustvit.engine.expectation import fresh_draws, share_right
from robustvit.engine.outputs import is_correct, is_usable
from robustvit.engine.plan import Job, last_age
from robustvit.engine.rows import BAD_OUTPUT, FAULTS, MEANS, Found, Rows, is_valid, regrouped
from robustvit.engine.runner import Runner
from robustvit.engine.scoring import scored
from robustvit.engine.search import is_reduced, search
from robustvit.engine.suite import CLEAN
from robustvit.results.outcomes import Outcomes

PATIENCE_FOR_TRANSFER = 60.0
# Of each batch of successes, so many are shown to the model again.
RECHECKED = 2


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
            "robust": robust & clean_correct & is_valid(fault),
            **more,
        }
        arrays = {name: values.cpu().numpy() for name, values in columns.items()}
        arrays["error"] = np.array([text or None for text in FAULTS])[fault.cpu().numpy()]
        if "means" in arrays:
            arrays["means"] = np.array([text or None for text in MEANS])[arrays["means"]]
        return Outcomes(self.runner.model.name, cell, self.index[row.cpu().numpy()], arrays)

    def clean_outcomes(self) -> Outcomes:
        rows = self.rows
        fault = ~is_usable(rows.logits) * BAD_OUTPUT
        share = {} if rows.draws is None else {"share": share_right(rows.draws, rows.label)}
        return self.outcomes(CLEAN, rows.chosen, rows.correct, fault, **share)

    def expectation(self, found: Found) -> tuple[Tensor, dict[str, Tensor]]:
        """Of a random model: its mean logits on these points, and how often it is right."""
        draws = fresh_draws(self.runner.verdicts, found.image, self.rows.key[found.row])
        share = share_right(draws, self.rows.label[found.row]) * is_valid(found.fault)
        return draws.mean(1), {"share": share}


@dataclass(frozen=True)
class Work:
    """`source` is attacked, and `targets` are scored. In a direct job they are the same model."""

    job: Job
    source: Seen
    targets: list[Seen]
    # For each of the job's attacks, the passes that each image took in it.
    _passes: dict[Attack, Tensor] = field(default_factory=dict)

    def run(self, chosen: Tensor) -> Iterator[Found]:
        return self.in_batches(self._searched(chosen))

    def _searched(self, left: Tensor) -> Iterator[Found]:
        runner, rows, attacks = self.source.runner, self.source.rows, self.job.attacks
        self._passes.update({attack: torch.zeros_like(rows.label) for attack in attacks})
        for attack in attacks:
            survivors = [left[:0]]
            for found in search(attack, runner, rows.only(left), self.job.runs_to_the_end):
                self._passes[attack][found.row] = found.passes
                if attack != attacks[-1]:
                    is_final = found.fooled | ~is_valid(found.fault)
                    survivors.append(found.row[~is_final])
                    found = found[is_final]
                yield found
            left = torch.cat(survivors).sort().values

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

    def has_lucky_success(self, found: Found) -> bool:
        """Whether a user's own code, asked again, clearly gets right an image that fooled it."""
        runner = self.source.runner
        if self.job.runs_to_the_end or runner.profile.is_stock or runner.is_random:
            return False
        # A success that is only a rare draw of the model comes late in its attack.
        late = found[(found.passes * found.fooled).topk(min(RECHECKED, len(found))).indices]
        if not len(late := late[late.fooled]):
            return False
        logits = runner.verdicts(late.image)
        gap = margin(logits, self.source.rows.label[late.row])
        return bool((gap < -0.01 * logits.nan_to_num(0, 0, 0).std(1)).any())

    def _distance(self, found: Found) -> Tensor:
        return self.job.attack.ball.length(found.image - self.source.rows.clean[found.row])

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
        source, distance = self.source, self._distance(found)
        share: dict[str, Tensor] = {}
        if source.runner.is_random and not self.job.attack.finds_smallest:
            logits, share = source.expectation(found)
            found = replace(found, fooled=~is_correct(logits, source.rows.label[found.row]))
        for cell in self.job.cells:
            fooled = found.fooled & (found.age <= last_age(cell))
            passes = found.passes - (found.age - last_age(cell)).clamp(min=0).long()
            if len(self._passes) > 1:
                fooled = fooled & cell.attack.allows(found.image, source.rows.clean[found.row])
                passes = self._passes[cell.attack][found.row]
            yield source.outcomes(
                cell.id,
                found.row,
                ~fooled,
                found.fault,
                distance=torch.where(fooled, distance, torch.nan),
                passes=passes,
                means=found.means * fooled,
                **share,
                **self._hit(found, source.runner),
            )

    def _scored(self, found: Found) -> Iterator[Outcomes]:
        distance = self._distance(found)
        for target in self.targets:
            if target.runner.is_random:
                logits, share = target.expectation(found)
            else:
                logits, share = scored(target.runner, target.rows, found, self.job.title), {}
            fault = torch.where(is_usable(logits), found.fault, BAD_OUTPUT)
            top1 = is_correct(logits, target.rows.label[found.row]) & is_valid(fault)
            for cell in self.job.cells:
                yield target.outcomes(
                    cell.id,
                    found.row,
                    top1,
                    fault,
                    top1=top1,
                    distance=distance,
                    passes=found.passes,
                    **share,
                    **self._hit(found, target.runner, logits),
                )
