"""Some images on the device, and each model's clean pass on them, made at first need."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.randomness import key_of
from robustvit.data.preprocessing import as_floats
from robustvit.engine.crafted import image_keys
from robustvit.engine.jobs import Seen, Work
from robustvit.engine.rows import clean_pass
from robustvit.engine.runner import Runner
from robustvit.engine.tasks import Group, Task

if TYPE_CHECKING:
    from robustvit.engine.run import Run


class Chunk:
    def __init__(self, run: "Run", group: Group, index: np.ndarray, pixels: Tensor) -> None:
        self.run, self.group, self.index, self.pixels = run, group, index, pixels
        self.clean = as_floats(pixels.to(group.targets[0].device))
        keys = [key_of(run.seed, run.images.names[at]) for at in index]
        self.key = torch.tensor(keys, device=self.clean.device)
        self.tasks = [task for task in group.tasks if len(self.pending(task))]
        self._seen: dict[Runner, Seen] = {}
        self._keys: dict[Runner, list[bytes]] = {}

    def pending(self, task: Task) -> np.ndarray:
        return np.flatnonzero(self.run.pending(task, self.index))

    def _label(self, runner: Runner) -> Tensor | None:
        labels = self.run.labels[runner]
        return None if labels is None else torch.from_numpy(labels[self.index]).to(runner.device)

    def seen_by(self, runner: Runner) -> Seen:
        if runner not in self._seen:
            own = [task for task in self.tasks if task.source is runner]
            gradient = any(task.job.starts_clean and len(self.pending(task)) for task in own)
            searched = any(runner in (task.source, *task.targets) for task in self.tasks)
            label, chosen = self._label(runner), None
            if label is not None and runner not in self.group.targets:
                left = np.unique(np.concatenate([self.pending(task) for task in own]))
                chosen = torch.from_numpy(left).to(runner.device)
            rows = clean_pass(runner, self.clean, label, self.key, gradient, searched, chosen)
            self._seen[runner] = Seen(runner, rows, self.index)
        return self._seen[runner]

    def unattacked(self, surrogate: Runner) -> Seen:
        """Enough for scoring its cached images: no pass, unless predictions stand in for labels."""
        if (label := self._label(surrogate)) is None:
            return self.seen_by(surrogate)
        rows = clean_pass(surrogate, self.clean, label, self.key, False, chosen=label[:0])
        return Seen(surrogate, rows, self.index)

    def keys(self, source: Seen) -> list[bytes]:
        if source.runner not in self._keys:
            self._keys[source.runner] = image_keys(source.rows, self.pixels)
        return self._keys[source.runner]

    def work(self, task: Task, source: Seen) -> Work:
        # A target that already has these cells is not scored again.
        lacking = [
            target
            for target in task.targets
            if any(
                self.run.ledger.missing(target.model.name, cell.id)[self.index].any()
                for cell in task.job.cells
            )
        ]
        return Work(task.job, source, [self.seen_by(target) for target in lacking])
