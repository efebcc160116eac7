"""What goes into an attack: some images, and one model's pass on them before any change."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.losses import log_odds
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.verify.predictions import is_correct
from robustvit.evaluation.verify.random_models import FRESH_DRAWS, fresh_draws


@dataclass(frozen=True)
class CleanBatch:
    """Tensors have one row for each image. `chosen` are the rows to attack."""

    model: PreparedModel
    clean: Tensor
    label: Tensor
    # Seeds each image's random draws.
    key: Tensor
    logits: Tensor
    # How near the boundary a rounded margin has to be for fp32 to decide.
    band: Tensor
    chosen: Tensor
    gradient: Tensor | None = None
    # If several rows share an image: each row's index in `clean`.
    image_index: Tensor | None = None
    # Further entries of each row's state.
    inputs: State = field(default_factory=dict)
    # Of a random model, whose `logits` are the mean of these: images × draws × classes.
    draws: Tensor | None = None

    def only(self, chosen: Tensor) -> Self:
        return replace(self, chosen=chosen)

    @property
    def correct(self) -> Tensor:
        return is_correct(self.logits, self.label)


def clean_pass(
    model: PreparedModel,
    clean: Tensor,
    label: Tensor | None,
    key: Tensor,
    gradient: bool,
    bands: bool = True,
    chosen: Tensor | None = None,
) -> CleanBatch:
    """Run `model` on the `clean` images in fp32.

    Args:
        label: Without labels, the model's own predictions take their place.
        gradient: Also take the first step's gradient, which FGSM, BIM and MI share.
        bands: Also measure each image's rounding band, if the search is in reduced precision.
        chosen: The rows to run, if not all.
    """
    chosen = torch.arange(len(clean), device=clean.device) if chosen is None else chosen
    logits, band = clean.new_zeros(len(clean), len(model.classes)), clean.new_zeros(len(clean))
    if model.is_random:
        draws = logits[:, None].repeat(1, FRESH_DRAWS, 1)
        if len(chosen):
            draws[chosen] = fresh_draws(model.logits, clean[chosen], key[chosen])
        label = draws.mean(1).argmax(1) if label is None else label
        return CleanBatch(model, clean, label, key, draws.mean(1), band, chosen, draws=draws)
    gradients, passes = torch.empty_like(clean) if gradient else None, model.passes
    for part in chosen.split(model.batch_size.images) if len(chosen) else ():
        x, rounded = clean.index_select(0, part), None
        if gradients is None:
            exact = model.logits(x)
        else:
            with torch.enable_grad():
                searching = model.gradients.for_search(passes.select(True, gradient=True))
                output = model(x.requires_grad_(), searching)
                exact = output.detach()
                if passes.reduces(gradient=True):
                    rounded, exact = exact, model.logits(x.detach())
                loss = log_odds(output, exact.argmax(1) if label is None else label[part])
            gradients[part], x = model.gradient(loss, x), x.detach()
        model.check_tuning(x, exact)
        logits[part] = exact
        if bands and passes.reduces(gradient=False):
            rounded = model.logits(x, reduced=True) if rounded is None else rounded
            band[part] = passes.select(True, gradient=False).band(exact, rounded)
    label = logits.argmax(1) if label is None else label
    return CleanBatch(model, clean, label, key, logits, band, chosen, gradients)
