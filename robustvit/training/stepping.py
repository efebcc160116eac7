"""One optimiser step, over micro-batches and ranks."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import nn

from robustvit.attacks.randomness import key_of
from robustvit.training.batches import Batch
from robustvit.training.objectives.base import Measures, Objective
from robustvit.training.optimization import Schedule, make_optimizer
from robustvit.training.ranks import Ranks


class Learner:
    def __init__(
        self,
        objective: Objective,
        ranks: Ranks,
        steps_per_epoch: int,
        seed: int,
        bf16: bool,
        compiled: bool,
    ) -> None:
        self.objective = objective.to(ranks.device).train()
        self.recipe, self.ranks, self.seed, self.bf16 = objective.recipe, ranks, seed, bf16
        self.optimizer = make_optimizer(objective, self.recipe)
        self.schedule = Schedule(self.optimizer, self.recipe, steps_per_epoch)
        decay = self.recipe.ema_decay
        self.ema = ModelEmaV3(objective.model.network, decay) if decay else None
        self._shared: Any = objective
        if ranks.world > 1:
            gpus = [ranks.device.index] if ranks.device.type == "cuda" else None
            self._shared = nn.parallel.DistributedDataParallel(
                objective, gpus, gradient_as_bucket_view=True
            )
        self._forward = torch.compile(self._shared) if compiled else self._shared

    def step(self, step: int, batches: Iterator[Batch], parts: int, whole: int) -> Measures:
        """Learn from the next `parts` micro-batches: this rank's share of `whole` images."""
        device = self.ranks.device
        self.schedule.set(step)
        step_key, progress = key_of(self.seed, step), (step + 1) / self.schedule.steps
        sums: Measures = {}
        for part, batch in enumerate(islice(batches, parts), 1):
            self._seed_dropout(key_of(self.seed, step, int(batch.key[0])))
            share = len(batch) / whole
            quiet = self._shared.no_sync if self.ranks.world > 1 and part < parts else nullcontext
            with quiet():
                with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                    inputs = self.objective.prepare(batch.to(device), step_key, progress)
                # A second autocast, because the first may have cached weights without gradients.
                with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                    measures = self._forward(*inputs)
                (measures["loss"] * share * self.ranks.world).backward()  # DDP takes the mean
            for name, value in measures.items():
                sums[name] = sums.get(name, 0) + value.detach() * share
        if self.recipe.clip_gradient:
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.recipe.clip_gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.ema:
            self.ema.update(self.objective.model.network)
        return sums

    def _seed_dropout(self, key: int) -> None:
        device = self.ranks.device
        on_gpu = device.type == "cuda"
        (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        ).manual_seed(key)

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
