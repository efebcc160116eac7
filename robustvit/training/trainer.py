"""One optimiser step, over micro-batches and ranks."""

import logging
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from timm.utils import ModelEmaV3
from torch import nn

from robustvit.attacks.randomness import key_of
from robustvit.errors import RobustvitError, first_line
from robustvit.training.compute import ComputeSettings
from robustvit.training.loader import Batch, BatchLoader
from robustvit.training.objectives.base import Measures, Objective
from robustvit.training.optimization import Schedule, make_optimizer
from robustvit.training.ranks import Ranks

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, objective: Objective, ranks: Ranks, batches: BatchLoader, compute: ComputeSettings
    ) -> None:
        self.objective = objective.to(ranks.device).train()
        objective.run_blocks = compute.backend.through_blocks
        self.recipe, self.ranks = objective.recipe, ranks
        self.batches, self.compute = batches, compute
        settings = self.recipe.optimization
        self.optimizer = make_optimizer(objective, settings, batches.size)
        lengths = (batches.size, batches.steps, batches.steps_per_epoch)
        self.schedule = Schedule(self.optimizer, settings, *lengths)
        self.parts = batches.micro_batches(ranks.rank, ranks.world, compute.micro_batch)
        has_batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in objective.modules())
        if has_batch_norm and min(map(len, self.parts)) * self.recipe.batch_multiple < 2:
            raise RobustvitError("BatchNorm needs two or more images in every micro-batch")
        decay = self.recipe.optimization.ema_decay
        self.ema = ModelEmaV3(objective.model.network, decay) if decay else None
        self._shared: Any = objective
        if ranks.world > 1:
            gpus = [ranks.device.index] if ranks.device.type == "cuda" else None
            self._shared = nn.parallel.DistributedDataParallel(
                objective, gpus, gradient_as_bucket_view=True
            )
        self._forward = torch.compile(self._shared) if compute.compiled else self._shared

    def stream(self, steps: range) -> Generator[Batch, None, None]:
        whole = [np.arange(self.batches.units)]
        parts = whole if self.objective.prepares_whole_batch else self.parts
        device, workers = self.ranks.device, self.compute.workers
        self.batches.load_into_memory(torch.device("cpu") if workers else device)
        is_on_host = bool(workers) or not self.batches.fits_in_memory
        return self.batches.stream(steps, parts, workers, pin=device.type == "cuda" and is_on_host)

    def _pieces(
        self, step: int, stream: Iterator[Batch]
    ) -> Iterator[tuple[tuple[Any, ...], float, bool]]:
        """The objective's inputs, their share of the whole step, and whether they are the last."""

        def prepared() -> tuple[Any, ...]:
            batch, seed = next(stream), self.batches.seed
            self._seed_dropout(int(batch.key[0]))
            with self.compute.backend.training():
                progress = (step + 1) / self.batches.steps
                return self.objective.prepare(
                    batch.to(self.ranks.device), key_of(seed, step), progress
                )

        if not self.objective.prepares_whole_batch:
            for part in range(1, len(self.parts) + 1):
                inputs = prepared()
                yield inputs, len(inputs[0]) / self.batches.size, part == len(self.parts)
            return
        inputs = prepared()
        count = len(inputs[0])
        if count < self.ranks.world:
            raise RobustvitError(
                f"the {count} images that are kept cannot be shared among all ranks"
            )
        mine = torch.arange(count).tensor_split(self.ranks.world)[self.ranks.rank]
        pieces = mine.tensor_split(min(len(self.parts), len(mine)))
        for part, rows in enumerate(pieces, 1):
            cut = tuple(value[rows] if isinstance(value, Batch) else value for value in inputs)
            yield cut, len(rows) / count, part == len(pieces)

    def step(self, step: int, stream: Iterator[Batch]) -> Measures:
        """Learn from one batch. Summed over the ranks, the figures returned are its means."""
        self.schedule.set(step)
        sums: Measures = {}
        for inputs, share, is_last in self._pieces(step, stream):
            with nullcontext() if is_last or self.ranks.world == 1 else self._shared.no_sync():
                with self.compute.backend.training():
                    measures = self._measures(inputs)
                (measures["loss"] * share * self.ranks.world).backward()  # DDP takes the mean
            for name, value in measures.items():
                sums[name] = sums.get(name, 0) + value.detach() * share
        if self.recipe.optimization.clip_gradient:
            nn.utils.clip_grad_norm_(
                self.objective.parameters(), self.recipe.optimization.clip_gradient
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.ema:
            self.ema.update(self.objective.model.network)
        return sums

    def _measures(self, inputs: tuple[Any, ...]) -> Measures:
        if self._forward is not self._shared:
            try:
                return self._forward(*inputs)
            except torch._dynamo.exc.TorchDynamoException as error:  # such as a missing compiler
                log.warning("Compiling failed (%s); going on without it.", first_line(error))
                self._forward = self._shared
        return self._shared(*inputs)

    def _seed_dropout(self, key: int) -> None:
        device = self.ranks.device
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(key)
        else:
            torch.default_generator.manual_seed(key)

    def state(self) -> dict[str, Any]:
        return {
            "weights": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "ema": self.ema.module.state_dict() if self.ema else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.ema:
            self.ema.module.load_state_dict(state["ema"])
