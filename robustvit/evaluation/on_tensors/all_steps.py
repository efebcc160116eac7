"""Take every step of an attack, at a cost that suits a training loop.

No verdict is needed, so a model is examined only at its first call.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from robustvit.attacks.base import Stepper
from robustvit.attacks.losses import log_odds
from robustvit.backends.gradients import input_gradient
from robustvit.backends.stem import fast_stem, find_stem
from robustvit.errors import RobustvitError
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.on_tensors.request import Request
from robustvit.evaluation.probe.eval_mode import eval_mode, evaluating
from robustvit.evaluation.probe.outputs import naming_failures, quick_probe, without_activation
from robustvit.evaluation.probe.snapshot import Snapshot
from robustvit.models.classifier import Classifier, resized
from robustvit.models.damped_vit import can_damp, damped_logits
from robustvit.models.outputs import OutputAdapter
from robustvit.models.shortcuts import Function
from robustvit.utils.devices import private_generators

# The tuned CPU path packs the weights anew at each call. These many operations repay that.
MIN_FLOPS_FOR_TUNING, MIN_FLOPS_A_WEIGHT = 1e9, 3500
# In a smaller batch, calling into Python costs more than a faster stem saves.
MIN_VALUES_FOR_FAST_STEM = 10_000


@dataclass
class _Traits:
    """What one look at a model showed. Training changes none of it, and it holds no network."""

    name: str
    size: tuple[int, ...]
    # The mean and std, unless they would change nothing.
    normalisation: tuple[Tensor, Tensor] | None
    adapter: OutputAdapter
    final_activation: str | None
    classes: int
    flops: int
    weights: int
    # The name of the first convolution, if its gradient can be computed faster.
    stem: str | None = None
    # For each precision that was asked for: whether its tuned pass agreed with the reference.
    tuning_agrees: dict[str, bool] = field(default_factory=dict)

    def logits(self, network: Function, x: Tensor) -> Tensor:
        x = resized(x, self.size)
        if self.normalisation:
            x = (x - self.normalisation[0]) / self.normalisation[1]
        return without_activation(self.adapter(network, x).float(), self.final_activation)


# For each model, by the shape and the device of its input, its settings and its parts.
_known: WeakKeyDictionary[nn.Module, dict[tuple, _Traits]] = WeakKeyDictionary()


def all_steps(attack: Stepper, request: Request) -> Tensor:
    known: dict[tuple, _Traits] = {}
    case: tuple = ()
    if isinstance(request.model, nn.Module):
        with evaluating(request.network) as parts:
            known = _known.setdefault(request.model, known)
            case = (request.x.shape[1:], request.x.device, repr(request.settings), *map(id, parts))
            if traits := known.get(case):
                return _run(attack, request, request.network, traits, request.classifier)
    model = request.classifier()
    with eval_mode(model, request.x.device, keep_counters=False):
        traits, is_stateless = _look_at(model, request.x)
        known |= {case: traits} if is_stateless else {}
        return _run(attack, request, model.network, traits, lambda: model)


def _run(
    attack: Stepper,
    request: Request,
    network: nn.Module,
    traits: _Traits,
    classifier: Callable[[], Classifier],
) -> Tensor:
    x, y, key = request.x, request.y, request.key
    request.check_labels(traits.classes, traits.name)
    logits: Function = partial(traits.logits, network)
    if attack.damps_tokens:
        if not can_damp(network):
            raise RobustvitError(
                f"{attack.name} needs one of timm's ViTs, and {traits.name} is not"
            )
        logits = partial(traits.logits, partial(damped_logits, network))
    if y is None:
        with torch.no_grad():
            y = logits(x).argmax(1)
    run = partial(attack, check=partial(_check_gradient, traits.name, logits, x))
    work = len(x) * attack.total_steps * traits.flops
    repays = work >= max(MIN_FLOPS_FOR_TUNING, MIN_FLOPS_A_WEIGHT * traits.weights)
    # A caller's own autocast says how they want the model run.
    may_tune = x.is_cpu and attack.uses_gradient and not torch.is_autocast_enabled("cpu")
    if repays and may_tune and (tuned := _tuned(classifier, request, traits, attack)):
        logits, size = tuned
        parts = zip(x.split(size), y.split(size), key.split(size), strict=True)
        return torch.cat([run(logits, *part) for part in parts])
    if may_tune and traits.stem and x.numel() >= MIN_VALUES_FOR_FAST_STEM:
        with fast_stem(network.get_submodule(traits.stem)):
            return run(logits, x, y, key)
    return run(logits, x, y, key)


def _tuned(
    classifier: Callable[[], Classifier], request: Request, traits: _Traits, attack: Stepper
) -> tuple[Function, int] | None:
    """The tuned back end's pass and its size of batch, if it agrees with the reference."""
    if traits.tuning_agrees.get(request.precision) is False:
        return None
    model, device = classifier(), request.x.device
    model.adapter = traits.adapter
    prepared = PreparedModel(model, device, probe=quick_probe(model, device))
    request.set_precision(prepared)
    passes = prepared.passes
    passes.is_trusted = request.precision in traits.tuning_agrees
    chosen, size = passes.select(True, gradient=True), prepared.slots(True, gradient=True)
    agrees = chosen is not passes.reference and chosen.backend.precision == passes.precision
    traits.tuning_agrees[request.precision] = agrees
    chosen = passes.damped(chosen) if attack.damps_tokens else chosen
    return (partial(prepared, chosen=chosen), size) if agrees else None


def _check_gradient(model: str, logits_of: Function, x: Tensor, gradient: Tensor) -> None:
    """Without one the attack would return mere noise, and the model would look robust."""
    sizes = gradient.abs().amax((1, 2, 3))
    if float(sizes.min()) > 0:
        return
    with torch.no_grad():
        logits = logits_of(x[:2])
    # A new network with a head of zeros has no gradient either, and nothing to hide.
    if bool((logits == logits[0, 0]).all()):
        return
    if not (sizes > 0).any():
        raise RobustvitError(f'{model} gives no gradient to follow; use "fast" or "square"')
    problem = f"{model} gives no gradient for some images, which stay unattacked"
    warnings.warn(f'{problem}; "fast" has other ways', stacklevel=1)


def _look_at(model: Classifier, x: Tensor) -> tuple[_Traits, bool]:
    """Also whether `evaluating` is enough: it has no hidden parts, and passes change nothing."""
    probe, settings = quick_probe(model, x.device), model.preprocessing
    is_normalised = any(settings.mean) or set(settings.std) != {1}
    traits = _Traits(
        model.name,
        settings.size,
        (model.mean, model.std) if is_normalised else None,
        model.adapter,
        probe.final_activation,
        classes=probe.output.shape[1],
        flops=probe.profile.flops,
        weights=sum(weight.numel() for weight in model.parameters()),
    )
    snapshot = Snapshot([] if probe.profile.is_library_model else [model.network])
    logits_of = partial(traits.logits, model.network)
    with naming_failures(model, x[:2]):
        gradient = _first_gradient(logits_of, x[:2])
    if x.is_cpu and (stem := find_stem(model.network)):
        with suppress(RuntimeError), fast_stem(model.network.get_submodule(stem)):
            error = (_first_gradient(logits_of, x[:2]) - gradient).norm()
            traits = replace(traits, stem=stem if error <= 1e-3 * gradient.norm() else None)
    return traits, not (model.hidden_parts or snapshot.changed())


@torch.enable_grad()
def _first_gradient(logits_of: Function, x: Tensor) -> Tensor:
    with private_generators(0, x.device):  # so that a call's draws do not depend on being the first
        logits = logits_of(x := x.clone().requires_grad_())
        return input_gradient(log_odds(logits, logits.argmax(1)), x)
