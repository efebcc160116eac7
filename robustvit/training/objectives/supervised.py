"""Cross-entropy, plus η times the jigsaw loss, on clean or on attacked images."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.pgd import PGD
from robustvit.settings import PixelDistance
from robustvit.training.feed import Batch
from robustvit.training.networks import Start
from robustvit.training.objectives.base import Measures, percent
from robustvit.training.objectives.by_image import ScoredByImage
from robustvit.training.recipe import Recipe

VALIDATION_ATTACK_STEPS = 10
# A new ViT that meets the whole budget at once may never learn, so the budget grows at first.
RAMP_SHARE = 0.3


class Supervised(ScoredByImage):
    def __init__(self, start: Start, recipe: Recipe) -> None:
        super().__init__(start, recipe)
        if recipe.adversarial:
            self.chosen_by = "pgd_top1"

    def prepare(self, batch: Batch, step_key: int, progress: float) -> tuple[Any, ...]:
        if not self.recipe.adversarial:
            return (batch,)
        self.eval()
        # A mixed image is attacked away from the class that it mostly shows.
        label, eps = batch.target.argmax(1), self.recipe.adversarial * min(progress / RAMP_SHARE, 1)
        x = self._attacked(
            batch.x.clamp(0, 1), label, batch.key, eps, self.recipe.adversarial_steps
        )
        self.train()
        return (replace(batch, x=x),)

    def _attacked(
        self, clean: Tensor, label: Tensor, key: Tensor, eps: float, steps: int
    ) -> Tensor:
        attack = PGD(
            eps=PixelDistance(eps),
            steps=steps,
            step_size=PixelDistance(min(2.5 / steps, 1.25) * eps),
        )
        state = {"clean": clean, "label": label, "key": key, "age": torch.zeros_like(key)}
        state |= attack.init(state, torch.empty(0))
        for _ in range(steps):
            x = state["x"].detach().requires_grad_()
            with torch.enable_grad():
                loss = attack.loss(self.model(x).float(), state)
                (gradient,) = torch.autograd.grad(loss.sum(), x)
            state |= attack.step(state, loss.detach(), gradient)
        return state["x"]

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
        if self.recipe.adversarial:
            attacked = self._attacked(
                x, label, key, self.recipe.adversarial, VALIDATION_ATTACK_STEPS
            )
            measures["pgd_top1"] = percent(right & (self.model(attacked).argmax(1) == label))
        return measures
