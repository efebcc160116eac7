"""Run jobs on one chunk of images that is on the device."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.base import Attack
from robustvit.data.transforms import as_floats
from robustvit.evaluation.execute.scoring import (
    as_arrays,
    clean_columns,
    direct_columns,
    final_image_columns,
)
from robustvit.evaluation.execute.transfer_cache import image_keys
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.backlog import Backlog
from robustvit.evaluation.plan.jobs import Job
from robustvit.evaluation.schedule.attack_result import AttackResult, rebatched
from robustvit.evaluation.schedule.clean_batch import CleanBatch, clean_pass
from robustvit.evaluation.schedule.search import is_reduced, on_survivors, search
from robustvit.evaluation.verify.faults import can_be_robust
from robustvit.runs.manifest import CLEAN
from robustvit.runs.outcomes import Outcomes

# Seconds that a crafted image waits for a full batch, in which it is scored.
PATIENCE_FOR_TRANSFER = 60.0


class Chunk:
    """`index` is each image's place in the data. Each model's clean pass is made at first need."""

    def __init__(
        self,
        index: np.ndarray,
        pixels: Tensor,
        key: Tensor,
        labels: Mapping[PreparedModel, np.ndarray | None],
        jobs: Sequence[Job],
        backlog: Backlog,
    ) -> None:
        self.index, self.pixels, self.key = index, pixels, key
        self.clean = as_floats(pixels.to(key.device))
        self._labels, self._backlog = labels, backlog
        self.jobs = [job for job in jobs if len(self.pending(job))]
        self._batches: dict[PreparedModel, CleanBatch] = {}
        self._cache_keys: dict[PreparedModel, list[bytes]] = {}
        # For each attack of the running job, the passes that each image took in it.
        self._passes: dict[Attack, Tensor] = {}

    def pending(self, job: Job) -> np.ndarray:
        return np.flatnonzero(self._backlog.of_job(job, self.index))

    def clean_batch(self, model: PreparedModel) -> CleanBatch:
        if model not in self._batches:
            own = [job for job in self.jobs if job.source is model]
            gradient = any(job.starts_clean and len(self.pending(job)) for job in own)
            bands = any(model in (job.source, *job.targets) for job in self.jobs)
            label, chosen = self._label(model), None
            if label is not None and model not in self._backlog.targets:
                left = np.unique(np.concatenate([self.pending(job) for job in own]))
                chosen = torch.from_numpy(left).to(model.device)
            batch = clean_pass(model, self.clean, label, self.key, gradient, bands, chosen)
            self._batches[model] = batch
        return self._batches[model]

    def batch_without_pass(self, surrogate: PreparedModel) -> CleanBatch:
        """Enough to score its cached images, unless its predictions have to serve as labels."""
        if (label := self._label(surrogate)) is None:
            return self.clean_batch(surrogate)
        return clean_pass(surrogate, self.clean, label, self.key, False, chosen=label[:0])

    def cache_keys(self, source: CleanBatch) -> list[bytes]:
        if source.model not in self._cache_keys:
            self._cache_keys[source.model] = image_keys(source, self.pixels)
        return self._cache_keys[source.model]

    def attack(self, job: Job) -> Iterator[AttackResult]:
        """The results for the job's pending images, in batches."""
        batch = self.clean_batch(job.source)
        self._passes = {attack: torch.zeros_like(batch.label) for attack in job.attacks}

        def run(attack: Attack, survivors: CleanBatch) -> Iterator[tuple[AttackResult, Tensor]]:
            for result in search(attack, survivors, job.runs_to_the_end):
                self._passes[attack][result.row] = result.passes
                yield result, result.fooled | ~can_be_robust(result.fault)

        pending = batch.only(torch.from_numpy(self.pending(job)).to(self.key.device))
        patience = PATIENCE_FOR_TRANSFER if job.runs_to_the_end else 0
        return rebatched(
            on_survivors(job.attacks, pending, run), job.source.batch_size.images, patience
        )

    def clean_outcomes(self, target: PreparedModel) -> Outcomes:
        batch = self.clean_batch(target)
        arrays = as_arrays(batch, batch.chosen, clean_columns(batch))
        return Outcomes(target.name, CLEAN, self.index, arrays)

    def outcomes(self, job: Job, source: CleanBatch, result: AttackResult) -> list[Outcomes]:
        index, outcomes = self.index[result.row.cpu().numpy()], []
        precision = job.source.passes.precision if is_reduced(job.attack, job.source) else "fp32"
        for target in job.targets:
            if not self._backlog.of_target(job, target, index).any():
                continue
            batch = self.clean_batch(target)
            if job.runs_to_the_end:
                by_cell = dict.fromkeys(job.cells, final_image_columns(job, source, batch, result))
            else:
                by_cell = dict(direct_columns(job, batch, result, self._passes))
            for cell, columns in by_cell.items():
                arrays = as_arrays(batch, result.row, columns)
                arrays["precision"] = np.full(len(index), precision)
                outcomes.append(Outcomes(target.name, cell.id, index, arrays))
        return outcomes

    def _label(self, model: PreparedModel) -> Tensor | None:
        labels = self._labels[model]
        return None if labels is None else torch.from_numpy(labels[self.index]).to(model.device)
