"""The images that this rank still has to run through each job."""

from collections.abc import Sequence

import numpy as np

from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.jobs import Job
from robustvit.runs.manifest import CLEAN
from robustvit.runs.outcomes import OutcomeStore
from robustvit.utils.cluster import rank_and_world

EVERY_IMAGE = slice(None)


class Backlog:
    """Its masks shrink as outcomes are stored, so resuming or retrying is running what is left."""

    def __init__(
        self,
        targets: Sequence[PreparedModel],
        jobs: Sequence[Job],
        store: OutcomeStore,
        has_clean: bool = True,
    ):
        self.targets, self.jobs, self.store, self._has_clean = targets, jobs, store, has_clean
        rank, world = rank_and_world()
        self.mine = np.arange(len(store.names)) % world == rank
        # With --save-adversarial: the images of each job that have no file yet.
        self.unsaved: dict[Job, np.ndarray] = {}

    def clean(self, target: PreparedModel) -> np.ndarray:
        return self.store.missing(target.name, CLEAN) & self.mine & self._has_clean

    def of_target(
        self, job: Job, target: PreparedModel, among: np.ndarray | slice = EVERY_IMAGE
    ) -> np.ndarray:
        return np.any([self.store.missing(target.name, cell.id)[among] for cell in job.cells], 0)

    def of_job(self, job: Job, among: np.ndarray | slice = EVERY_IMAGE) -> np.ndarray:
        missing = [self.of_target(job, target, among) for target in job.targets]
        if job in self.unsaved:
            missing.append(self.unsaved[job][among])
        return np.any(missing, axis=0) & self.mine[among]

    def cost(self) -> float:
        """In forward passes, as an undefended model would need them."""
        clean = sum(self.clean(target).sum() for target in self.targets)
        return float(clean + sum(job.cost * self.of_job(job).sum() for job in self.jobs))
