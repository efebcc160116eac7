"""Patch-Fool, an attack on one patch of a vision transformer."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AttackedModel, WholeBatch
from robustvit.attacks.losses import log_odds
from robustvit.attacks.randomness import noise_like
from robustvit.config.fields import Count, NonNegative
from robustvit.threats.patch import Patch
from robustvit.utils.tensors import per_image

CHOOSING_LAYER = 4  # the block whose attention chooses the patch, counted from 0, in a ViT of 12


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class PatchFool(WholeBatch):
    """Rewrites the patch that gets most attention, and draws more attention to it.

    Fu et al., 2022: https://arxiv.org/abs/2203.08392

    Args:
        patch_size: The patch's side in pixels. `Patch` gives the default.
        steps: The number of steps.
        learning_rate: Adam's first learning rate.
        attention_weight: The weight of the attention loss beside the classification loss.
    """

    name, title, norm = "patch-fool", "Patch-Fool", "patch"
    threat: ClassVar[Patch]
    needs_reference = False

    patch_size: Count | None = None
    steps: Count = 250
    # The authors' 0.22 is in normalised units, of which a pixel's range is about 4.4.
    learning_rate: NonNegative = 0.05
    attention_weight: NonNegative = 0.002

    def __post_init__(self) -> None:
        object.__setattr__(self, "threat", Patch(self.patch_size))

    def caveat(self, model: AttackedModel) -> str:
        patch = self.threat.shape(model.input_size)
        how = (
            "its attention"
            if model.has_attention(patch)
            else "the gradient, as it has no attention"
        )
        return f"it rewrote {patch[0]}×{patch[1]} pixels for {model.name}, chosen by {how}"

    def perturb(self, model: AttackedModel, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        size = self.threat.shape(x.shape[2:])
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

    def _choose(
        self, model: AttackedModel, x: Tensor, label: Tensor, size: tuple[int, int]
    ) -> Tensor:
        """The patch that gets most attention or, without attention, has the largest gradient."""
        with torch.enable_grad():
            logits, received = model.with_attention(x := x.clone().requires_grad_(), size)
            if received:
                return received[CHOOSING_LAYER * len(received) // 12].exp().mean(1).argmax(1)
            (gradient,) = torch.autograd.grad(log_odds(logits, label).sum(), x)
        return self.threat.sum_by_patch(gradient.abs()).argmax(1)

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
        length = gradient.square().flatten(1).sum(1).clamp(min=1e-30)
        overlap = ((toward * gradient).flatten(1).sum(1) / length).clamp(max=0)
        return gradient + self.attention_weight * (toward - per_image(overlap) * gradient)


def _mask(chosen: Tensor, x: Tensor, patch: tuple[int, int]) -> Tensor:
    down, across = (
        torch.arange(side, device=x.device) // step
        for side, step in zip(x.shape[2:], patch, strict=True)
    )
    return down[:, None] * (across[-1] + 1) + across == per_image(chosen)
