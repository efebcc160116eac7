"""Test on a few real images whether a model's gradient predicts its real change.

Where it does not, find out which other sources of a gradient do.
"""

from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor

from robustvit.attacks.losses import margin
from robustvit.attacks.multi_round import GradientSource
from robustvit.attacks.randomness import noise_like
from robustvit.backends.gradients import input_gradient
from robustvit.backends.smoothing import smoothed
from robustvit.errors import first_line
from robustvit.evaluation.probe.gradient_sources import (
    GradientSources,
    LayerWatcher,
    fitted,
    shaped_like,
)
from robustvit.evaluation.probe.outputs import OutputProbe
from robustvit.models.shortcuts import Function
from robustvit.utils.devices import is_out_of_memory, private_generators
from robustvit.utils.tensors import per_image

# The first look takes few images, and fewer of a large model. Any doubt brings in all of them.
CHECKED_IMAGES, FIRST_IMAGES, FIRST_IMAGES_IF_LARGE, LARGE_FLOPS = 16, 4, 2, 1e9
# Whole pixel levels, so that rounding to bytes or to fp16 does not swallow the step.
STEP = 2 / 255
# Only so many pixels move that the margin should change by this share of the logits' range.
PREDICTED_SHARE = 0.1
# The real change over the predicted one. Sound models stay between about a half and 1.5.
MIN_RATIO, MAX_RATIO = 0.2, 4.0
# How many times as much another gradient has to gain: if a pass is seen to cut its own, and if not.
MIN_ADVANTAGE_PAST_A_CUT, MIN_ADVANTAGE = 1.15, 1.5
MIN_SCALE_OF_SCORES = 0.2
# Enough for rounding to pass a gradient, and too little to change any other slope.
MIN_SMOOTHING = 1e-3


@dataclass(frozen=True)
class GradientCheck:
    # Why its own gradient or scores cannot be trusted, as a clause. Empty if they can.
    fault: str = ""
    # The median of the real change over the predicted one, where there is one.
    ratio: float | None = None
    gives_labels_only: bool = False
    # Its pass or its backward pass raises if a gradient is asked for.
    refuses_gradient: bool = False
    uses_inner_scores: bool = False
    # Its outputs say less than its last layer's scores do.
    hides_scores: bool = False
    # The sources of a gradient that make progress, the best first.
    sources: tuple[GradientSource, ...] = ("own",)
    checked: bool = False

    @property
    def has_scores(self) -> bool:
        return self.uses_inner_scores or not self.gives_labels_only


def check_gradient(
    sources: GradientSources, x: Tensor, probe: OutputProbe, batch_size: int
) -> GradientCheck:
    """Test the gradient on `x`, which are up to `CHECKED_IMAGES` real images."""
    is_repeatable = probe.is_repeatable  # if not, two passes cannot be compared
    few = FIRST_IMAGES_IF_LARGE if probe.profile.flops > LARGE_FLOPS else FIRST_IMAGES
    parts = [_BatchCheck(sources, part, is_repeatable) for part in x[:few].split(batch_size)]
    if any(part.has_doubts for part in parts):
        parts = [_BatchCheck(sources, part, is_repeatable) for part in x.split(batch_size)]
    # Batches of few images vote.
    doubtful = [part for part in parts if part.result().fault]
    if 2 * len(doubtful) < len(parts):
        doubtful, parts = [], [part for part in parts if part not in doubtful]
    found = (doubtful or parts)[0].result()
    if not (found.fault or sources.stand_in):
        return found
    sources = replace(
        sources, uses_inner_scores=found.uses_inner_scores, has_scores=found.has_scores
    )
    gains = [part.gains(sources) for part in doubtful or parts]
    typical = {source: median(each.get(source, 0) for each in gains) for source in gains[0]}
    usable = (source for source, gain in typical.items() if gain > -torch.inf)
    return replace(found, sources=tuple(sorted(usable, key=typical.__getitem__, reverse=True)))


def _seeded(function: Function, x: Tensor) -> Tensor:
    with private_generators(0, x.device):
        return function(x)


class _BatchCheck:
    """The test on one batch of images."""

    def __init__(self, sources: GradientSources, x: Tensor, is_repeatable: bool) -> None:
        self.sources, self.x, self.is_repeatable = sources, x, is_repeatable
        self.refusal = ""
        self.watcher: LayerWatcher
        try:
            self.logits, self.gradient = self._with_gradient(self._watched, x)
        except Exception as error:  # such as a model that hands its input to numpy
            if is_out_of_memory(error):
                raise
            self.refusal = first_line(error, 80)
            self.logits, self.gradient = _seeded(self._watched, x), torch.zeros_like(x)
        self.top = self.logits.argmax(1)
        self.has_no_gradient = ~self.gradient.flatten(1).any(1)
        self.ratios = self._ratios()
        self.is_off = ~((self.ratios > MIN_RATIO) & (self.ratios < MAX_RATIO))
        self.is_off &= self.has_no_gradient | is_repeatable
        self.is_preprocessed, self.inner = self._is_preprocessed(), self._inner_scores()
        self.has_cut_entry = not all(each.requires_grad for each in self.watcher.entries)
        self.may_need_bpda = self.is_preprocessed or self.has_cut_entry
        self.fault_of_scores = self._fault_of_scores()
        self.structural_fault = self.fault_of_scores or self._fault_of_a_part()

    @property
    def has_doubts(self) -> bool:
        return bool(self.is_off.any() or self.structural_fault or self.sources.stand_in)

    def _watched(self, x: Tensor) -> Tensor:
        with LayerWatcher(x, self.sources.outputs) as self.watcher:
            return self.sources.logits(x)

    def _with_gradient(self, function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            logits = _seeded(function, x)
            gradient = input_gradient(margin(logits, logits.argmax(1)), x)
        is_finite = gradient.isfinite().flatten(1).all(1)
        return logits.detach(), gradient.where(per_image(is_finite), 0)

    def _ratios(self) -> Tensor:
        step = (self.x + STEP * self.gradient.sign()).clamp(0, 1) - self.x
        finite = self.logits.nan_to_num(neginf=torch.inf)
        wanted = PREDICTED_SHARE * (self.logits.amax(1) - finite.amin(1))
        share = wanted / (step * self.gradient).flatten(1).sum(1)
        step = step * (noise_like(step, self.top * 0, self.top * 0).abs() < per_image(share))
        predicted = (step * self.gradient).sum((1, 2, 3))
        return self._gain(self.sources.logits, step, self.logits) / predicted

    def _gain(self, function: Function, step: Tensor, before: Tensor) -> Tensor:
        after = _seeded(function, (self.x + step).clamp(0, 1)).detach()
        return margin(after, self.top) - margin(before, self.top)

    def _is_preprocessed(self) -> bool:
        """Whether more than a normalisation lies between the pixels and a network."""
        pairs = (
            (shaped_like(self.x, each), each.detach().float()) for each in self.watcher.entries
        )
        return any(
            pixels is not None and (fitted(pixels, given) - given).norm() > 1e-3 * given.norm()
            for pixels, given in pairs
        )

    def _inner_scores(self) -> Tensor | None:
        """The last layer's scores, or the mean of several that vote, if the output follows them."""
        if not (heads := self.watcher.heads):
            return None
        inner = self.sources.competing(self.watcher.scores.detach())
        if len(heads) > 1:
            is_vote = len(self.logits.unique()) <= len(heads) + 1 and self.has_no_gradient.all()
            return inner if is_vote and (inner.argmax(1) == self.top).float().mean() > 0.5 else None
        ranked = self.logits.gather(1, inner.argsort(1))
        keeps_order = (ranked[:, 1:] >= ranked[:, :-1] - 1e-5 * ranked[:, :-1].abs()).all(1)
        return inner if keeps_order.float().mean() > 0.75 else None

    @property
    def gives_labels_only(self) -> bool:
        is_top = self.logits == self.logits.amax(1, keepdim=True)
        is_low = self.logits == self.logits.min()
        has_two_values = (is_top | is_low).all() and len(self.logits[is_top].unique()) == 1
        return bool(has_two_values and (is_top.sum(1) == 1).all() and self.has_no_gradient.all())

    def _fault_of_scores(self) -> str:
        if self.gives_labels_only:
            return "it gives only its decision"
        if self.inner is None:
            return ""
        # A saturated softmax keeps only the classes near the top, which are those that matter.
        top = self.inner.topk(min(self.inner.shape[1], 5), dim=1).indices
        inner, outer = (
            (scores.gather(1, top) - scores.gather(1, top[:, :1])).double()
            for scores in (self.inner, self.logits)
        )
        scale = (inner * outer).sum() / inner.square().sum()
        if (outer - scale * inner).norm() > 0.1 * outer.norm():
            return "its scores are squashed or rounded after its last layer"
        return "its scores are shrunk after its last layer" if scale < MIN_SCALE_OF_SCORES else ""

    def _fault_of_a_part(self) -> str:
        """A gradient can predict small changes well, and still leave out a part of the model."""
        if not self.is_repeatable or self.has_no_gradient.all():
            return ""
        is_cut = self.watcher.has_cuts or self.has_cut_entry
        if not (is_cut or self.is_preprocessed):
            return ""
        zeros = torch.zeros_like(self.top)
        nearby = (self.x + STEP * noise_like(self.x, zeros, zeros)).clamp(0, 1)
        if not self._with_gradient(self.sources.logits, nearby)[1].any():
            return "its gradient vanishes once an image is changed"
        own = self._gain(self.sources.logits, STEP * self.gradient.sign(), self.logits).median()
        enough = max(float(own), 0) * (MIN_ADVANTAGE_PAST_A_CUT if is_cut else MIN_ADVANTAGE)
        if self.may_need_bpda and self._progress(self.sources, "bpda") > enough:
            return "the steps before its first layer spoil its gradient"
        if self.watcher.has_cuts and self._progress(self.sources, "straight through") > enough:
            return "a part of it is rounded or detached, and is missing from its gradient"
        return ""

    def _progress(self, sources: GradientSources, source: GradientSource) -> float:
        """The margin that one step on this source's gradient gains; -inf if it has none."""
        function = smoothed(sources.through(source), MIN_SMOOTHING, sources.outputs)
        try:
            scores, gradient = self._with_gradient(function, self.x)
        except Exception as error:  # the model is the user's code, in a setting that is new to it
            if is_out_of_memory(error):
                raise
            return -torch.inf
        if not gradient.any():
            return -torch.inf
        return float(self._gain(function, STEP * gradient.sign(), scores).median())

    def result(self) -> GradientCheck:
        ratio = float(self.ratios.nanmedian()) if self.is_repeatable else torch.nan
        fault = self.structural_fault
        if self.refusal and not self.gives_labels_only:
            fault = f"it gives no gradient ({self.refusal})"
        elif self.has_no_gradient.float().mean() > 0.5 and not self.gives_labels_only:
            fault = "its gradient is zero or not finite"
        elif self.is_off.float().mean() > 0.5 and not fault:
            typical = float(self.ratios[self.is_off].nanmedian())
            fault = f"its real change is often {typical:.2g} times what its gradient predicts"
        return GradientCheck(
            fault,
            ratio if abs(ratio) < torch.inf else None,
            self.gives_labels_only,
            bool(self.refusal),
            uses_inner_scores=bool(fault) and self.inner is not None,
            hides_scores=bool(self.fault_of_scores),
        )

    def gains(self, sources: GradientSources) -> dict[GradientSource, float]:
        """The progress of each source of a gradient that could differ from the others."""
        own = self._progress(sources, "own")
        applies: dict[GradientSource, bool] = {
            "straight through": self.watcher.has_cuts and not self.refusal,
            "bpda": self.may_need_bpda or own <= 0,
            "inner network": self.is_preprocessed,
            "stand-in": sources.stand_in is not None,
        }
        others = {name: self._progress(sources, name) for name in applies if applies[name]}
        return {"own": own, **others}
