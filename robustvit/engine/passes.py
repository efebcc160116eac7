"""A model's pass on each back end, used only once it has matched the reference on the probe."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from robustvit.attacks.losses import log_odds
from robustvit.backends import tuned_backend
from robustvit.backends.base import Backend
from robustvit.devices import is_out_of_memory
from robustvit.engine.precision import BAND_ERRORS, error_scale, rounding_error
from robustvit.engine.probe import Probe
from robustvit.models.classifier import Classifier
from robustvit.models.shortcuts import Function, shortcut

log = logging.getLogger(__name__)
# Lifts small gradients above fp16's floor. A power of two, so that fp32 is unchanged by it.
GRADIENT_SCALE = 256.0
# In fp32 and in reduced precision, as shares of the logits' range and of the gradient's length.
MAX_LOGIT_ERROR, MAX_GRADIENT_ERROR = (1e-3, 0.2), (0.02, 0.5)


def input_gradient(loss: Tensor, x: Tensor, wanted: Tensor | None = None) -> Tensor:
    """Each row's gradient of its own loss. Rows that are not `wanted` get zeros."""
    gradient = None
    if loss.requires_grad:
        scale = torch.full_like(loss, GRADIENT_SCALE) * (1 if wanted is None else wanted)
        (gradient,) = torch.autograd.grad(loss, x, scale, allow_unused=True)
    # A model that cuts its gradient off is reported like one whose gradient is zero.
    return torch.zeros_like(x) if gradient is None else gradient.contiguous() / GRADIENT_SCALE


def agree(exact: Tensor, logits: Tensor, reduced: bool = False) -> bool:
    """Whether only rounding tells these logits from the reference's."""
    finite = exact[exact.isfinite()]
    if not len(finite):
        return False
    spread = finite.max() - finite.min()
    errors = rounding_error(exact, logits)[exact.amax(1).isfinite()]
    return bool((errors <= MAX_LOGIT_ERROR[reduced] * spread).all())


@dataclass(eq=False)
class Pass:
    """`logits` maps [0,1] images to logits, as `backend` computes them."""

    backend: Backend
    logits: Function
    # How far rounding moved the logits against each other on the probe.
    error: float = 0.0

    def band(self, exact: Tensor, rounded: Tensor) -> Tensor:
        """For each image, from its clean logits in fp32 and as this pass rounds them."""
        return BAND_ERRORS * error_scale(exact, rounded, self.backend.dtype).clamp(min=self.error)


class Passes:
    """`with_ends(network)` puts the normalisation and the handling of outputs around a network."""

    def __init__(
        self, model: Classifier, probe: Probe, with_ends: Callable[[Function], Function]
    ) -> None:
        self.model, self.probe, self.with_ends = model, probe, with_ends
        self.device = probe.image.device
        self.reference = Pass(Backend(self.device), with_ends(model.network))
        # Traced now, since fx patches every module while it works and decoding threads come later.
        self._network = shortcut(model.network) if probe.draws == 1 else None
        self.use(tuned_backend(self.device))

    def use(self, kind: type[Backend]) -> None:
        self.kind = kind
        self._built: dict[str, Pass] = {}
        self._unfused: dict[Pass, Pass] = {}
        self._chosen: dict[tuple[str, bool], Pass] = {}

    def get(self, precision: str, gradient: bool) -> Pass:
        """The fastest pass that is sound. In place of an unsound one, the next more exact."""
        key = (precision, gradient)
        if key not in self._chosen:
            self._chosen[key] = self._choose(precision, gradient)
        return self._chosen[key]

    def unfused(self, chosen: Pass) -> Pass:
        """The same pass with its activations as calls of their own, which can be caught."""
        if chosen is self.reference or not self.probe.profile.is_stock:
            return chosen
        if chosen not in self._unfused:
            # A back end fuses only the kinds of network that it knows.
            assert self._network is not None
            network = chosen.backend.prepare(partial(self._network), self.probe.profile)
            self._unfused[chosen] = replace(chosen, logits=self.with_ends(network))
        return self._unfused[chosen]

    @property
    def is_tuned(self) -> bool:
        return any(chosen is not self.reference for chosen in self._chosen.values())

    def _choose(self, precision: str, gradient: bool) -> Pass:
        # Two passes of a random model cannot be compared.
        if self._network is None or self.kind is Backend:
            return self.reference
        backend = self.kind(self.device, precision)
        if backend.is_plain(self.probe.profile) and self._network is self.model.network:
            return self.reference
        try:
            if precision not in self._built:
                network = backend.prepare(self._network, self.probe.profile)
                self._built[precision] = Pass(backend, self.with_ends(network))
            if self._matches(self._built[precision], gradient):
                return self._built[precision]
        except Exception as error:  # the model is the user's code, in a setting that is new to it
            if is_out_of_memory(error):
                raise
            log.debug("%s fails in tuned %s.", self.model.name, precision, exc_info=True)
        if not backend.is_reduced:
            return self.reference
        what = "gradient" if gradient else "output"
        log.info("%s loses its %s in %s, so it runs in fp32.", self.model.name, what, precision)
        return self.get("fp32", gradient)

    def _matches(self, tuned: Pass, gradient: bool) -> bool:
        reduced = tuned.backend.is_reduced
        logits, found = self.on_probe(tuned, gradient)
        tuned.error = float(error_scale(self._logits, logits, tuned.backend.dtype))
        if not agree(self._logits, logits, reduced):
            return False
        if not gradient:
            return True
        exact = self.exact_gradient
        return bool((found - exact).norm() <= MAX_GRADIENT_ERROR[reduced] * exact.norm())

    def on_probe(self, chosen: Pass, gradient: bool) -> tuple[Tensor, Tensor]:
        """The probe's logits and, if asked for, their gradient."""
        x = self.probe.image.clone().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            logits = chosen.backend.map(chosen.logits, x, self.probe.profile)
            return logits.detach(), input_gradient(log_odds(logits, self._logits.argmax(1)), x)

    @cached_property
    def _logits(self) -> Tensor:
        return self.with_ends(lambda x: self.probe.output)(self.probe.image)

    @cached_property
    def exact_gradient(self) -> Tensor:
        return self.on_probe(self.reference, gradient=True)[1]
