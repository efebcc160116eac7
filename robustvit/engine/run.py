"""Stream the images through every job that still has work for them."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.randomness import key_of
from robustvit.data.image_set import ImageSet, Unreadable
from robustvit.data.stream import chunks
from robustvit.devices import is_out_of_memory, rank_and_world
from robustvit.engine.examples import ExamplePicker
from robustvit.engine.export import Export
from robustvit.engine.jobs import Seen, Work
from robustvit.engine.plan import Job
from robustvit.engine.precision import PrecisionGuard
from robustvit.engine.rows import clean_pass
from robustvit.engine.runner import ModelFailed, Runner
from robustvit.engine.suite import CLEAN
from robustvit.errors import RobustvitError, first_line
from robustvit.progress import Advance
from robustvit.results.outcomes import Ledger

log = logging.getLogger(__name__)
# Batches to a chunk. Only a chunk's last images run in a part-empty batch, which a GPU minds.
CHUNK_BATCHES = {"cpu": 8, "cuda": 16}
MOST_CHUNK_BYTES = 3 << 30


@dataclass(frozen=True)
class Task:
    """A job, the model that it attacks, and the targets that its images are scored on."""

    job: Job
    source: Runner
    targets: tuple[Runner, ...]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(target.model.name, cell.id) for target in self.targets for cell in self.job.cells]

    @cached_property
    def weight(self) -> float:
        forward, gradient = self.job.passes(len(self.source.classes), typical=True)
        return forward + 2 * gradient


@dataclass(frozen=True)
class Group:
    """Targets that see the same pixels, and so share decoding and transfer crafting."""

    targets: tuple[Runner, ...]
    tasks: list[Task]

    @property
    def chunk_size(self) -> int:
        first = self.targets[0]
        wanted = first.batch_size * CHUNK_BATCHES[first.device.type]
        return max(min(wanted, MOST_CHUNK_BYTES // (4 * first.model.preprocessing.values)), 1)


def _groups(
    jobs: Sequence[Job], targets: Sequence[Runner], surrogates: dict[str, Runner]
) -> Iterator[Group]:
    by_geometry: dict[object, list[Runner]] = {}
    for target in targets:
        by_geometry.setdefault(target.model.preprocessing.geometry, []).append(target)
    for alike in map(tuple, by_geometry.values()):
        direct = [Task(job, t, (t,)) for t in alike for job in jobs if job.surrogate is None]
        crafted = [Task(job, surrogates[job.surrogate], alike) for job in jobs if job.surrogate]
        yield Group(alike, direct + crafted)


class Run:
    def __init__(
        self,
        images: ImageSet,
        targets: Sequence[Runner],
        surrogates: dict[str, Runner],
        jobs: Sequence[Job],
        ledger: Ledger,
        seed: int,
        precision: str,
        export: Export | None = None,
    ) -> None:
        self.images, self.ledger, self.seed, self.export = images, ledger, seed, export
        self.groups = list(_groups(jobs, targets, surrogates))
        self.runners = [*targets, *surrogates.values()]
        self.labels = {runner: runner.labels(images) for runner in self.runners}
        # Images that were sound when the run began. The others go on without them.
        self.unreadable: list[Unreadable] = []
        rank, world = rank_and_world()
        self.leads, self.examples = rank == 0, ExamplePicker(ledger.folder, images.names)
        self.mine = np.arange(len(images)) % world == rank
        self.guard = PrecisionGuard(precision, int(self.mine.sum()), ledger.folder)
        self.unsaved = {name: export.missing(name) for name in self.saved_sets} if export else {}

    @property
    def tasks(self) -> list[Task]:
        return [task for group in self.groups for task in group.tasks]

    @property
    def saved_sets(self) -> dict[str, Task]:
        return {name: task for task in self.tasks for name in self._set_names(task)}

    def _set_names(self, task: Task) -> list[str]:
        shared = task.job.surrogate is not None and len(self.groups) == 1
        prefix = "" if shared else f"{task.targets[0].model.name}/"
        return [prefix + cell.id for cell in task.job.cells]

    def pending(self, task: Task) -> np.ndarray:
        lacking = [self.ledger.missing(*pair) for pair in task.pairs]
        lacking += [self.unsaved[name] for name in self._set_names(task) if self.export]
        return np.any(lacking, axis=0) & self.mine

    def pending_clean(self, target: Runner) -> np.ndarray:
        return self.ledger.missing(target.model.name, CLEAN) & self.mine

    @property
    def targets(self) -> list[Runner]:
        return [target for group in self.groups for target in group.targets]

    def work_left(self) -> float:
        """In forward passes, as an undefended model would need them."""
        clean = sum(self.pending_clean(target).sum() for target in self.targets)
        return float(clean + sum(task.weight * self.pending(task).sum() for task in self.tasks))

    def execute(self, advance: Advance) -> None:
        for group in self.groups:
            lacking = [*map(self.pending_clean, group.targets), *map(self.pending, group.tasks)]
            wanted = np.flatnonzero(np.any(lacking, axis=0))
            geometry = group.targets[0].model.preprocessing
            for index, pixels in chunks(
                self.images, wanted, geometry, group.chunk_size, self.unreadable
            ):
                # The ledger knows what is done, so starting a chunk again loses nothing.
                while len(index):
                    size = group.chunk_size
                    if self._attempt(
                        partial(self._chunk, group, index[:size], pixels[:size], advance)
                    ):
                        index, pixels = index[size:], pixels[size:]

    def _attempt(self, work: Callable[[], None]) -> bool:
        """If the work fails for a reason that another setting can cure, change that setting."""
        is_compiled = any(runner.compiled for runner in self.runners)
        try:
            work()
            return True
        except (RuntimeError, MemoryError, ModelFailed) as error:
            if is_out_of_memory(error):
                self._halve_batches()
            elif is_compiled:
                log.warning("Compiled code failed (%s); going on without it.", first_line(error))
                for runner in self.runners:
                    runner.compiled.clear()
            else:
                raise
        if is_compiled:
            torch.compiler.reset()  # CUDA graphs hold memory of their own
        gc.collect()
        torch.cuda.empty_cache()
        return False

    def _halve_batches(self) -> None:
        if all(runner.batch_size == 1 for runner in self.runners):
            raise RobustvitError("out of memory, even with one image at a time")
        for runner in self.runners:
            runner.batch_size = max(runner.batch_size // 2, 1)
        log.warning("Out of memory; going on with batches of %d.", self.runners[0].batch_size)

    def _chunk(self, group: Group, index: np.ndarray, pixels: Tensor, advance: Advance) -> None:
        device = group.targets[0].device
        clean = pixels.to(device)
        key = torch.tensor([key_of(self.seed, self.images.names[i]) for i in index], device=device)
        tasks = [task for task in group.tasks if self.pending(task)[index].any()]
        seen: dict[Runner, Seen] = {}

        def see(runner: Runner) -> Seen:
            if runner not in seen:
                labels = self.labels[runner]
                label = None if labels is None else torch.from_numpy(labels[index]).to(device)
                gradient = any(t.source is runner and t.job.starts_clean for t in tasks)
                seen[runner] = Seen(runner, clean_pass(runner, clean, label, key, gradient), index)
            return seen[runner]

        for target in group.targets:
            if count := self.pending_clean(target)[index].sum():
                self.ledger.record(see(target).clean_outcomes())
                advance(count, CLEAN)
        for task in tasks:
            # A target that already has these cells is not scored again.
            scored = [
                target
                for target in task.targets
                if any(
                    self.ledger.missing(target.model.name, c.id)[index].any()
                    for c in task.job.cells
                )
            ]
            work = Work(task.job, see(task.source), [see(target) for target in scored])
            chosen = torch.from_numpy(np.flatnonzero(self.pending(task)[index])).to(device)
            advance(0, task.job.title)
            for found, outcomes in self.guard.run(work, chosen):
                if self.export:
                    self.export.save(self._set_names(task), work, found)
                    for name in self._set_names(task):
                        self.unsaved[name][index[found.row.cpu().numpy()]] = False
                if self.leads:
                    self.examples.offer(work, found, outcomes)
                for batch in outcomes:
                    self.ledger.record(batch)
                advance(task.weight * len(found), task.job.title)
