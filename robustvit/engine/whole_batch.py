"""Run an attack that takes a batch from start to end, and trust nothing that it returns."""

import torch
from torch import Tensor, nn

from robustvit.attacks.base import WholeBatch
from robustvit.devices import private_generators
from robustvit.engine.outputs import is_usable
from robustvit.engine.rows import (
    BAD_GRADIENT,
    BAD_OUTPUT,
    OUT_OF_BOUNDS,
    ZERO_GRADIENT,
    Found,
    Rows,
)
from robustvit.engine.runner import Runner
from robustvit.images import per_image
from robustvit.models.attention import attends_to, logits_and_attention


class Lent(nn.Module):
    """The model as another library sees it. It counts passes, and watches the gradients."""

    def __init__(self, runner: Runner, reference: bool) -> None:
        super().__init__()
        self.runner, self.classes = runner, len(runner.classes)
        self.needs_reference = reference
        # Libraries look at a parameter to learn the device.
        self.anchor = nn.Parameter(torch.zeros((), device=runner.device), requires_grad=False)
        self.gradients: list[Tensor] = []
        self.eval()

    def _watched(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            self.runner.backward_passes += len(x)
            x = x.view_as(x)
            x.register_hook(lambda gradient: self.gradients.append(gradient.abs().max()))
        return x

    def forward(self, x: Tensor) -> Tensor:
        x = self._watched(x)
        # A model that cuts its gradient off gets a zero one, which is then reported.
        chosen = self.runner.passes.reference
        if not self.needs_reference:
            chosen = self.runner.chosen(False, x.requires_grad and torch.is_grad_enabled())
        return self.runner(x, self.runner.searching(chosen)) + 0 * x.flatten(1)[:, :1]

    def with_attention(self, x: Tensor, patch: tuple[int, int]) -> tuple[Tensor, list[Tensor]]:
        network = self.runner.model.network
        if not (self.runner.profile.is_stock and attends_to(network, patch)):
            return self(x), []
        self.runner.forward_passes += len(x)
        logits, paid = logits_and_attention(network, self.runner.model.normalize(self._watched(x)))
        return self.runner.competing(logits), paid

    def gradient_fault(self) -> int:
        """Which image it belongs to is unknown, so it taints every survivor of the batch."""
        if not self.gradients:
            return 0
        sizes = torch.stack(self.gradients)
        return BAD_GRADIENT if not sizes.isfinite().all() else ZERO_GRADIENT * (not sizes.any())


def run_whole_batch(attack: WholeBatch, runner: Runner, rows: Rows, transfer: bool) -> Found:
    row, before, model = rows.chosen, runner.forward_passes, Lent(runner, attack.needs_reference)
    clean, label, key = rows.clean[row], rows.label[row], rows.key[row]
    # Such attacks draw from the global generators, and some reseed them.
    with private_generators(int(key[0]) % 2**32, runner.device), torch.enable_grad():
        image = attack.perturb(model, clean.clone(), label.clone(), key).detach()
    logits = runner.verdicts(image)
    allowed = attack.allows(image, clean)
    fault = torch.where(allowed, ~is_usable(logits) * BAD_OUTPUT, OUT_OF_BOUNDS)
    fooled = (logits.argmax(1) != label) & (fault == 0)
    fault = torch.where(fooled | (fault > 0), fault, model.gradient_fault())
    # It does not say which image took which pass, so each gets the batch's mean.
    passes = torch.full_like(row, (runner.forward_passes - before) // len(row))
    keeps = fooled | (allowed & ((transfer and attack.returns_last) or runner.is_random))
    image = torch.where(per_image(keeps), image, clean)
    # One draw is no verdict on a random model. Its best point is scored afresh in the end.
    return Found.of(row, image, fooled=fooled & (not runner.is_random), passes=passes, fault=fault)
