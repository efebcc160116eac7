"""Give an attack the gradient that it should follow: the model's own, or a way around it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robustvit.attacks.multi_round import PLAIN, Route
from robustvit.backends.smoothing import smoothed
from robustvit.evaluation.inference.classes import OutputClasses
from robustvit.evaluation.inference.passes import Pass, Passes
from robustvit.evaluation.probe.gradient_check import MIN_SMOOTHING, GradientCheck, check_gradient
from robustvit.evaluation.probe.gradient_sources import GradientSources
from robustvit.evaluation.probe.outputs import naming_failures
from robustvit.evaluation.verify.random_models import averaged
from robustvit.models.shortcuts import Function


class Gradients:
    def __init__(self, passes: Passes, classes: OutputClasses) -> None:
        self._passes, self._classes = passes, classes
        # Until `run_check` is called, the gradient is taken to be sound.
        self.check = GradientCheck()
        # The passes of a model that the user has named for its gradient.
        self.stand_in: Passes | None = None

    def run_check(self, x: Tensor, batch_size: int) -> None:
        """Test the gradient on the real images `x`. Later searches go by the result."""
        with naming_failures(self._passes.classifier, x), torch.no_grad():
            check = check_gradient(self._sources(), x, self._passes.probe, batch_size)
        self.check = replace(check, checked=True)
        self._passes.keeps_to_reference = bool(check.fault)

    def for_search(self, chosen: Pass, route: Route = PLAIN, gradient: bool = False) -> Pass:
        """What an attack on that `route` runs in place of `chosen`."""
        logits, outputs, probe = chosen.logits, len(self._classes.all_names), self._passes.probe
        if route == PLAIN:
            logits = partial(_detached, logits) if self.check.refuses_gradient else logits
        elif self.check.fault or route.source != "own":
            chosen, logits = self._passes.reference, self._sources().through(route.source)
            if gradient:
                logits = smoothed(logits, max(route.smoothing, MIN_SMOOTHING), outputs)
        elif route.smoothing:
            logits = smoothed(self._passes.unfused(chosen).logits, route.smoothing, outputs)
        if probe.is_random:
            logits = averaged(logits, probe.draws)
        return chosen if logits is chosen.logits else replace(chosen, logits=logits)

    def _sources(self) -> GradientSources:
        return GradientSources(
            self._passes.reference.logits,
            len(self._classes.all_names),
            self._classes.competing,
            self.check.uses_inner_scores,
            self.check.has_scores,
            self.stand_in.reference.logits if self.stand_in else None,
        )


def _detached(logits: Function, x: Tensor) -> Tensor:
    return logits(x.detach())
