"""Pair each job with the model that it attacks and the targets that it is scored on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from robustvit.engine.plan import Job
from robustvit.engine.runner import Runner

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
    def runners(self) -> set[Runner]:
        return {*self.targets, *(task.source for task in self.tasks)}

    @property
    def chunk_size(self) -> int:
        first = self.targets[0]
        wanted = first.batch_size * CHUNK_BATCHES[first.device.type]
        return max(min(wanted, MOST_CHUNK_BYTES // (4 * first.model.preprocessing.values)), 1)


def groups_of(
    jobs: Sequence[Job], targets: Sequence[Runner], surrogates: dict[str, Runner]
) -> Iterator[Group]:
    by_geometry: dict[object, list[Runner]] = {}
    for target in targets:
        by_geometry.setdefault(target.model.preprocessing.geometry, []).append(target)
    for alike in map(tuple, by_geometry.values()):
        direct = [Task(job, t, (t,)) for t in alike for job in jobs if job.surrogate is None]
        crafted = [Task(job, surrogates[job.surrogate], alike) for job in jobs if job.surrogate]
        yield Group(alike, direct + crafted)
