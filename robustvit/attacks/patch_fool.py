"""Patch-Fool (Fu et al., 2022): rewrite one patch freely, and draw the model's attention to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import Subject, WholeBatch
from robustvit.attacks.losses import log_odds
from robustvit.attacks.randomness import noise_like
from robustvit.data.preprocessing import LARGEST_SMALL_IMAGE
from robustvit.images import per_image
from robustvit.threats.norms import NORMS

CHOOSING_LAYER = 4  # of 12, from 0


@dataclass(frozen=True, kw_only=True)
class PatchFool(WholeBatch):
    name, title, norm = "patch-fool", "Patch-Fool", "patch"
    ball = NORMS["l2"]
    needs_reference = False

    # By default a fourteenth of the side, as DeiT has, or a quarter for small images.
    patch_size: int | None = None
    steps: int = 250
    # The authors' 0.22 is in normalised units, of which a pixel's range is about 4.4.
    learning_rate: float = 0.05
    attention_weight: float = 0.002

    @property
    def most_passes(self) -> int:
        return self.steps

    def patch_of(self, size: Sequence[int]) -> tuple[int, int]:
        """It depends on the image alone, so that all targets face the same budget."""
        height, width = (
            self.patch_size or max(s // (14 if s > LARGEST_SMALL_IMAGE else 4), 1) for s in size
        )
        return height, width

    def allows(self, x: Tensor, clean: Tensor) -> Tensor:
        changed = _by_patch((x != clean).float(), self.patch_of(x.shape[2:])) > 0
        return WholeBatch.allows(self, x, clean) & (changed.sum(1) <= 1)

    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        size = self.patch_of(x.shape[2:])
        chosen = self._choose(model, x, label, size)
        mask = _mask(chosen, x, size)
        patch = ((noise_like(x, key, torch.zeros_like(key)) + 1) / 2).requires_grad_()
        optimizer = torch.optim.Adam([patch], self.learning_rate, maximize=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.95)
        found, live = x.clone(), torch.arange(len(x), device=x.device)
        for _ in range(self.steps):
            with torch.enable_grad():
                image = torch.where(mask[live], patch[live], x[live])
                logits, received = model.with_attention(image, size)
                wrong = logits.argmax(1) != label[live]
                found[live[wrong]] = image.detach()[wrong]
                if wrong.all():
                    break
                patch.grad = self._gradient(patch, logits, label[live], received, chosen[live])
            optimizer.step()
            schedule.step()
            patch.data.clamp_(0, 1)
            live = live[~wrong]
        return found

    def _choose(self, model: Subject, x: Tensor, label: Tensor, size: tuple[int, int]) -> Tensor:
        """The patch that gets most attention or, without attention, has the largest gradient."""
        with torch.enable_grad():
            logits, received = model.with_attention(x := x.clone().requires_grad_(), size)
            if received:
                return received[CHOOSING_LAYER * len(received) // 12].exp().mean(1).argmax(1)
            (gradient,) = torch.autograd.grad(log_odds(logits, label).sum(), x)
        return _by_patch(gradient.abs(), size).argmax(1)

    def _gradient(
        self, patch: Tensor, logits: Tensor, label: Tensor, received: list[Tensor], chosen: Tensor
    ) -> Tensor:
        layers = received[1 : len(received) // 2]
        loss = log_odds(logits, label).sum()
        (gradient,) = torch.autograd.grad(loss, patch, retain_graph=bool(layers))
        if not layers:
            return gradient
        rows = torch.arange(len(chosen), device=chosen.device)
        attention = torch.stack([layer[rows, :, chosen].mean(1) for layer in layers]).sum()
        (toward,) = torch.autograd.grad(attention, patch)
        # Where attention works against the classification loss, that part of it is dropped.
        overlap = (toward * gradient).flatten(1).sum(1) / gradient.square().flatten(1).sum(1).clamp(
            min=1e-30
        )
        return gradient + self.attention_weight * (
            toward - per_image(overlap.clamp(max=0)) * gradient
        )


def _by_patch(values: Tensor, patch: tuple[int, int]) -> Tensor:
    pooled = torch.nn.functional.avg_pool2d(values, patch, ceil_mode=True, divisor_override=1)
    return pooled.sum(1).flatten(1)


def _mask(chosen: Tensor, x: Tensor, patch: tuple[int, int]) -> Tensor:
    down, across = (
        torch.arange(side, device=x.device) // step
        for side, step in zip(x.shape[2:], patch, strict=True)
    )
    return down[:, None] * (across[-1] + 1) + across == per_image(chosen)
