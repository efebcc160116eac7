"""Stream the images through every job that still has work for them."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robustvit.data.image_set import ImageSet, Unreadable
from robustvit.data.stream import chunks
from robustvit.devices import is_out_of_memory, rank_and_world
from robustvit.engine.chunk import Chunk
from robustvit.engine.crafted import CraftedCache, fetch, keep
from robustvit.engine.examples import ExamplePicker
from robustvit.engine.export import Export
from robustvit.engine.jobs import Work
from robustvit.engine.plan import Job
from robustvit.engine.probe import ModelFailed
from robustvit.engine.rows import Found
from robustvit.engine.runner import Runner, StartAgain
from robustvit.engine.suite import CLEAN
from robustvit.engine.tasks import Group, Task, groups_of
from robustvit.errors import RobustvitError, first_line
from robustvit.image_cache import Shelf
from robustvit.progress import Advance
from robustvit.results.outcomes import Ledger

log = logging.getLogger(__name__)
EVERY_IMAGE = slice(None)


class Run:
    def __init__(
        self,
        images: ImageSet,
        targets: Sequence[Runner],
        surrogates: dict[str, Runner],
        jobs: Sequence[Job],
        ledger: Ledger,
        seed: int,
        export: Export | None = None,
        cache: CraftedCache | None = None,
    ) -> None:
        self.images, self.ledger, self.seed, self.export = images, ledger, seed, export
        self.groups = list(groups_of(jobs, targets, surrogates))
        self.runners = [*targets, *surrogates.values()]
        self.labels = {runner: runner.labels(images) for runner in self.runners}
        # Images that were sound when the run began. The others go on without them.
        self.unreadable: list[Unreadable] = []
        self.notes: list[str] = []
        # The models whose outputs have changed with use.
        self.drifted: set[str] = set()
        rank, world = rank_and_world()
        self.leads, self.examples = rank == 0, ExamplePicker(ledger.folder, images.names)
        self.mine = np.arange(len(images)) % world == rank
        self.cache, self.cache_hits = cache, 0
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

    def pending(self, task: Task, among: np.ndarray | slice = EVERY_IMAGE) -> np.ndarray:
        lacking = [self.ledger.missing(*pair)[among] for pair in task.pairs]
        lacking += [self.unsaved[name][among] for name in self._set_names(task) if self.export]
        return np.any(lacking, axis=0) & self.mine[among]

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
            geometry, device = group.targets[0].model.preprocessing, group.targets[0].device
            for index, pixels in chunks(
                self.images, wanted, geometry, group.chunk_size, self.unreadable, device
            ):
                # The ledger knows what is done, so starting a chunk again loses nothing.
                while len(index):
                    size = group.chunk_size
                    if self._attempt(
                        partial(self._chunk, group, index[:size], pixels[:size], advance)
                    ):
                        index, pixels = index[size:], pixels[size:]
                self.drifted |= {r.model.name for r in group.runners if r.has_drifted()}
        if self.export:
            self.export.wait()
        if self.cache:
            self.cache.store.wait()

    def _attempt(self, work: Callable[[], None]) -> bool:
        """If the work fails for a reason that another setting can cure, change that setting."""
        was_compiled = any(runner.compiles for runner in self.runners)
        try:
            work()
            return True
        except StartAgain as change:
            log.warning("%s", change)
            self.notes.append(str(change))
        except (RuntimeError, MemoryError, ModelFailed) as error:
            if is_out_of_memory(error):
                self._halve_batches()
            elif any([runner.fall_back() for runner in self.runners]):  # noqa: C419 (all must)
                what = "Compiled code" if was_compiled else "The tuned back end"
                log.warning("%s failed (%s); going on without it.", what, first_line(error))
            else:
                raise
        if was_compiled:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        return False

    def _halve_batches(self) -> None:
        if not any([runner.halve_batch() for runner in self.runners]):  # noqa: C419 (all must)
            raise RobustvitError("out of memory, even with one image at a time")
        log.warning("Out of memory; going on with batches of %d.", self.runners[0].batch_size)

    def _chunk(self, group: Group, index: np.ndarray, pixels: Tensor, advance: Advance) -> None:
        chunk = Chunk(self, group, index, pixels)
        for target in group.targets:
            if count := self.pending_clean(target)[index].sum():
                self.ledger.record(chunk.seen_by(target).clean_outcomes())
                advance(count, CLEAN)
        # What is cached comes first, so that a surrogate sees only the images that are left.
        for task in chunk.tasks:
            if (shelf := self._shelf(task)) and shelf.places:
                work = chunk.work(task, chunk.unattacked(task.source))
                cached = fetch(shelf, chunk.pending(task), chunk.clean, chunk.keys(work.source))
                for found in work.in_batches(cached):
                    self._record(task, work, found, advance)
                    self.cache_hits += len(found)
        for task in chunk.tasks:
            if not len(rows := chunk.pending(task)):
                continue
            advance(0, task.job.title)
            work, shelf = chunk.work(task, chunk.seen_by(task.source)), self._shelf(task)
            for found in work.run(torch.from_numpy(rows).to(chunk.clean.device)):
                if shelf:
                    keep(shelf, found, chunk.clean, chunk.keys(work.source))
                self._record(task, work, found, advance)

    def _shelf(self, task: Task) -> Shelf | None:
        if self.cache is None or task.job.surrogate is None:
            return None
        return self.cache.shelf(task.source, task.job.attack, task.job.title)

    def _record(self, task: Task, work: Work, found: Found, advance: Advance) -> None:
        outcomes = work.outcomes(found)
        if work.has_lucky_success(found):
            self.drifted.add(task.source.model.name)
        if self.export:
            self.export.save(self._set_names(task), work, found)
            for name in self._set_names(task):
                self.unsaved[name][work.source.index[found.row.cpu().numpy()]] = False
        if self.leads:
            self.examples.offer(work, found, outcomes)
        for batch in outcomes:
            self.ledger.record(batch)
        advance(task.weight * len(found), task.job.title)
