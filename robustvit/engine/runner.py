"""A model as the engine runs it: its classes, its precision, its batch size and its pass counts."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.base import Route
from robustvit.backends import tuned_backend
from robustvit.backends.base import Backend
from robustvit.backends.smoothing import smoothed
from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import classes_for, model_labels
from robustvit.engine.diagnosis import LEAST_SMOOTHING, Diagnosis, diagnose
from robustvit.engine.expectation import averaged
from robustvit.engine.passes import Pass, Passes, agree, input_gradient
from robustvit.engine.precision import MIN_FLOPS_FOR_REDUCING, breaks_band
from robustvit.engine.probe import blaming, check_large_batch, is_repeated, probe, seeded_pass
from robustvit.engine.routes import Routes
from robustvit.errors import RobustvitError
from robustvit.models.classifier import Classifier, resized
from robustvit.models.shortcuts import Function

MAX_SLOTS = 1024


class StartAgain(Exception):
    """The model now runs in a more exact way, so the work in flight has to be done again."""


def _detached(logits: Function, x: Tensor) -> Tensor:
    return logits(x.detach())


class Runner:
    """Runs a model that is already `borrowed`."""

    def __init__(self, model: Classifier, device: torch.device, batch_size: int | None = None):
        self.model, self.device = model, device
        self.forward_passes = self.backward_passes = 0
        self.probe = probe(model, device, one_at_a_time=batch_size == 1)
        self.profile, outputs = self.probe.profile, self.probe.output.shape[1]
        self.classes = self.all_classes = model.classes or classes_for(outputs)
        if len(self.classes) != outputs:
            counts = f"{outputs} outputs, but {len(self.classes)} classes are named"
            raise RobustvitError(f"{model.name} has {counts}")
        # The outputs that compete, if not all do. `classes` then names only these.
        self.kept: Tensor | None = None
        self.passes = Passes(model, self.probe, lambda network: partial(self._logits, network))
        # Of the search. Whatever is near the boundary is decided in fp32.
        self.precision = "fp32"
        self.compiles = False
        self.batch_size = batch_size or self.passes.kind(device).fitting_batch(self.profile)
        self._is_batch_given = batch_size is not None
        check_large_batch(model, self.probe, self.batch_size)
        self.is_random = self.probe.draws > 1
        # Until `diagnose` has run, the model is taken to be sound.
        self.diagnosis, self.is_diagnosed = Diagnosis(), False
        self.stand_in: Runner | None = None

    def restrict_to(self, images: ImageSet) -> None:
        """From now on, only the classes that these images have are the model's outputs."""
        if not images.labelled:
            raise RobustvitError(f"--restrict-classes needs labels, and {images.source} has none")
        kept = np.unique(self._outputs_for(images))
        if len(kept) < 2:
            raise RobustvitError(f"--restrict-classes: {images.source} has only one class")
        if len(kept) < len(self.all_classes):
            self.kept = torch.from_numpy(kept).to(self.device)
            self.classes = tuple(self.all_classes[at] for at in kept)

    def labels(self, images: ImageSet) -> np.ndarray | None:
        """Each image's place among `classes`, or None if its clean prediction has to serve."""
        if not images.labelled:
            return None
        labels = self._outputs_for(images)
        return labels if self.kept is None else np.searchsorted(self.kept.cpu().numpy(), labels)

    def _outputs_for(self, images: ImageSet) -> np.ndarray:
        return model_labels(images, self.all_classes, self.model.name, self.model.trainer)

    def competing(self, outputs: Tensor) -> Tensor:
        return outputs if self.kept is None else outputs[:, self.kept]

    @property
    def gains_from_reducing(self) -> bool:
        return self.profile.flops >= MIN_FLOPS_FOR_REDUCING and not self.is_random

    def start_compiling(self) -> None:
        self.passes.use(tuned_backend(self.device, compile=True))
        self.compiles = True

    def fall_back(self) -> bool:
        """After a failure, go on in a plainer way. False if there is none."""
        if self.compiles:
            self.compiles = False
        elif self.passes.is_tuned:
            self.passes.use(Backend)
        else:
            return False
        return True

    def halve_batch(self) -> bool:
        """After running out of memory. False if it already takes one image at a time."""
        could_shrink = self.batch_size > 1 or not self._is_batch_given
        self._is_batch_given |= self.batch_size == 1
        self.batch_size = max(self.batch_size // 2, 1)
        return could_shrink

    def chosen(self, reduced: bool, gradient: bool) -> Pass:
        if self.diagnosis.fault:  # a defence's steps and jumps leave no rounding band to rely on
            return self.passes.reference
        return self.passes.get(self.precision if reduced else "fp32", gradient)

    def _routes(self) -> Routes:
        return Routes(
            self.passes.reference.logits,
            len(self.all_classes),
            self.competing,
            self.diagnosis.uses_inner_scores,
            self.diagnosis.has_scores,
            self.stand_in and self.stand_in.passes.reference.logits,
        )

    def diagnose(self, x: Tensor) -> None:
        """Test its gradient on the real images `x`. The search then goes by what that shows."""
        with blaming(self.model, x), torch.no_grad():
            self.diagnosis = diagnose(
                self._routes(), x, self.profile.flops, self.probe.is_repeatable, self.batch_size
            )
        self.is_diagnosed = True

    def searching(self, chosen: Pass, route: Route | None = None, gradient: bool = False) -> Pass:
        """What an attack follows in place of `chosen`: its own gradient, or that of a `route`."""
        logits, outputs = chosen.logits, len(self.all_classes)
        if route and (self.diagnosis.fault or route.source != "own"):
            chosen, logits = self.passes.reference, self._routes().through(route.source)
            if gradient:
                logits = smoothed(logits, max(route.smoothing, LEAST_SMOOTHING), outputs)
        elif route and route.smoothing:
            logits = smoothed(self.passes.unfused(chosen).logits, route.smoothing, outputs)
        elif self.diagnosis.refuses_gradient:
            logits = partial(_detached, logits)
        if self.is_random:
            logits = averaged(logits, self.probe.draws)
        return chosen if logits is chosen.logits else replace(chosen, logits=logits)

    def mean_verdicts(self, x: Tensor, route: Route | None = None) -> Tensor:
        """The logits as an attack sees them: a random model's are the mean of many draws."""
        return self.verdicts(x, chosen=self.searching(self.chosen(False, gradient=False), route))

    def reduces(self, gradient: bool) -> bool:
        """Whether a search with or without gradients runs in reduced precision."""
        return self.precision != "fp32" and self.chosen(True, gradient).backend.is_reduced

    def slots(self, reduced: bool, gradient: bool) -> int:
        """The number of images in a full batch of such passes."""
        if self._is_batch_given:
            return self.batch_size
        factor = self.chosen(reduced, gradient).backend.batch_factor(gradient)
        return min(self.batch_size * factor, MAX_SLOTS)

    def check_rounding(self, exact: Tensor, rounded: Tensor, band: Tensor) -> None:
        """Stop reducing if fp32 shows that these margins' bands were too narrow."""
        if breaks_band(exact, rounded, band).any():
            was, self.precision = self.precision, "fp32"
            raise StartAgain(
                f"{self.model.name} rounded worse in {was} than its clean images showed, so it "
                "went on in fp32. With --precision fp32, its earlier outcomes are exact too."
            )

    def check_tuning(self, x: Tensor, logits: Tensor) -> None:
        """A user's own code may branch where the probe did not, so real images check it too."""
        reference = self.passes.reference
        if self.profile.is_stock or self.chosen(False, gradient=False) is reference:
            return
        with torch.no_grad():
            if not agree(self(x, reference), logits):
                self.passes.use(Backend)
                name = self.model.name
                raise StartAgain(f"{name} differs on the tuned back end, so it went on without it.")

    @torch.no_grad()
    def has_drifted(self) -> bool:
        """Whether use has changed what a user's own code makes of the probe's image."""
        if self.profile.is_stock or not self.probe.is_repeatable:
            return False
        return not is_repeated(seeded_pass(self.model, self.probe.image), self.probe.output)

    def _logits(self, network: Function, x: Tensor) -> Tensor:
        x = self.model.normalize(resized(x, self.model.preprocessing.size))
        output, ending = self.competing(network(x).float()), self.probe.ending
        if ending is None:
            return output
        # For a softmax this gives the logits up to a shift, which no loss notices.
        odds = output / (1 - output).clamp(min=1e-8) if ending == "sigmoid" else output
        return odds.clamp(min=1e-37).log()

    def __call__(self, x: Tensor, chosen: Pass | None = None, compiled: bool = False) -> Tensor:
        """The logits of one batch, in fp32 unless another pass is `chosen`."""
        chosen = chosen or self.chosen(False, x.requires_grad and torch.is_grad_enabled())
        function = chosen.backend.compiled(chosen.logits) if compiled else chosen.logits
        self.forward_passes += len(x)
        with blaming(self.model, x):
            return chosen.backend.map(function, x, self.profile)

    @torch.no_grad()
    def verdicts(self, x: Tensor, reduced: bool = False, chosen: Pass | None = None) -> Tensor:
        """The logits of any number of images. A random model's are those of one draw."""
        chosen = chosen or self.chosen(reduced, gradient=False)
        return torch.cat([self(part, chosen) for part in x.split(self.slots(reduced, False))])

    def gradient(self, loss: Tensor, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Each row's gradient of its own loss. A CPU skips the rows that are not `wanted`."""
        skips = wanted is not None and x.device.type == "cpu"
        self.backward_passes += int(wanted.sum()) if skips else len(x)  # type: ignore[union-attr]
        with blaming(self.model, x):
            return input_gradient(loss, x, wanted)
