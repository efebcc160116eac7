"""Cross-entropy, plus η times the jigsaw loss, on clean, noisy or attacked images."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.pgd import PGD
from robustvit.attacks.randomness import gaussian_like
from robustvit.config.recipe import Recipe
from robustvit.training.initial_model import InitialModel
from robustvit.training.loader import Batch
from robustvit.training.objectives.base import Measures, percent
from robustvit.training.objectives.by_image import ScoredByImage

VALIDATION_ATTACK_STEPS = 10
# A new ViT that meets the whole budget at once may never learn, so the budget grows at first.
RAMP_SHARE = 0.3


class Supervised(ScoredByImage):
    def __init__(self, initial: InitialModel, recipe: Recipe) -> None:
        super().__init__(initial, recipe)
        if recipe.loss.adversarial:
            self.chosen_by = "pgd_top1"
        if recipe.loss.noise:
            self.chosen_by = "noisy_top1"

    def prepare(self, batch: Batch, step_key: int, progress: float) -> tuple[Any, ...]:
        if self.recipe.loss.noise:
            return (replace(batch, x=self._noisy(batch.x, batch.key)),)
        if not self.recipe.loss.adversarial:
            return (batch,)
        self.eval()
        # A mixed image is attacked away from the class that it mostly shows.
        label = batch.target.argmax(1)
        eps = self.recipe.loss.adversarial * min(progress / RAMP_SHARE, 1)
        x = self._attacked(
            batch.x.clamp(0, 1), label, batch.key, eps, self.recipe.loss.adversarial_steps
        )
        self.train()
        return (replace(batch, x=x),)

    def _noisy(self, x: Tensor, key: Tensor) -> Tensor:
        """Not clipped, as in a certificate."""
        return x + (self.recipe.loss.noise or 0) * gaussian_like(x, key, torch.zeros_like(key))

    def _attacked(
        self, clean: Tensor, label: Tensor, key: Tensor, eps: float, steps: int
    ) -> Tensor:
        attack = PGD(eps=eps, steps=steps, step_size=min(2.5 / steps, 1.25) * eps)
        return attack(self.model, clean, label, key)

    def _logits(self, x: Tensor, key: Tensor) -> tuple[Tensor, Measures]:
        if not hasattr(self.nets[0], "forward_head"):
            return self.model(x).float(), {}
        found, jigsaw = self.both_flows(0, x, key)
        return self.nets[0].forward_head(found).float(), jigsaw

    def forward(self, batch: Batch) -> Measures:  # type: ignore[override]
        logits, jigsaw = self._logits(batch.x, batch.key)
        return self.with_jigsaw(F.cross_entropy(logits, batch.target), jigsaw)

    def measure(self, x: Tensor, label: Tensor, key: Tensor) -> Measures:
        logits, jigsaw = self._logits(x, key)
        right = logits.argmax(1) == label
        measures = {"top1": percent(right), "class_loss": F.cross_entropy(logits, label), **jigsaw}
        if self.recipe.loss.adversarial:
            attacked = self._attacked(
                x, label, key, self.recipe.loss.adversarial, VALIDATION_ATTACK_STEPS
            )
            measures["pgd_top1"] = percent(right & (self.model(attacked).argmax(1) == label))
        if self.recipe.loss.noise:
            measures["noisy_top1"] = percent(self.model(self._noisy(x, key)).argmax(1) == label)
        return measures
