"""Learn what kind of model this is, from its outputs on one fixed image."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.backends.profile import Profile, profiling
from robustvit.devices import is_out_of_memory
from robustvit.errors import RobustvitError, first_line
from robustvit.models.classifier import Classifier

LOOKS_FOR_RANDOMNESS, DRAWS_OF_A_RANDOM_MODEL = 6, 20


class ModelFailed(RobustvitError):
    pass


@contextmanager
def blaming(model: Classifier, x: Tensor, hint: str = "") -> Iterator[None]:
    """Turn whatever the model raises on `x` into one line that names it."""
    try:
        yield
    except Exception as error:  # the model is the user's code
        if is_out_of_memory(error):
            raise
        shape = "×".join(map(str, x.shape[1:]))
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ModelFailed(f"{model.name} failed on {shape} input with {cause}{hint}") from error


@dataclass(frozen=True)
class Probe:
    image: Tensor
    output: Tensor
    profile: Profile
    # A final softmax or sigmoid, which would flatten the gradients that attacks follow.
    ending: str | None
    # Passes that one gradient averages: more than 1 if the model is random.
    draws: int

    @property
    def signature(self) -> list[float]:
        return self.output[0, :8].nan_to_num().tolist() if self.draws == 1 else [0.0]

    @property
    def logit_range(self) -> float:
        finite = self.output[self.output.isfinite()]
        return float(self.output.max() - finite.amin()) if len(finite) else 0.0


@torch.no_grad()
def probe(model: Classifier, device: torch.device) -> Probe:
    """`model` is frozen, in evaluation mode and on `device`."""
    shape = (1, model.preprocessing.channels, *model.preprocessing.size)
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
    with (
        blaming(model, image, "; --input-size and --channels change that input"),
        profiling(model.network, image) as profile,
    ):
        output = model(image)
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise RobustvitError(f"{model.name} must return images×classes logits, not {found}")
    output = output.float()
    again = (model(image).float() for _ in range(1 if profile.is_stock else LOOKS_FOR_RANDOMNESS))
    is_steady = all(each.allclose(output, rtol=1e-4, atol=1e-5, equal_nan=True) for each in again)
    draws = 1 if is_steady else DRAWS_OF_A_RANDOM_MODEL
    profile.activation_bytes *= draws
    return Probe(image, output, profile, _ending(model, image, output), draws)


def _ending(model: Classifier, image: Tensor, output: Tensor) -> str | None:
    if not (output.min() >= 0 and output.max() <= 1):
        return None
    if abs(output.sum() - 1) < 1e-5:
        return "softmax"
    # Small logits lie in [0,1] too, so only the last operation can tell.
    with suppress(RuntimeError), torch.enable_grad():  # a black box may refuse gradients
        if "Sigmoid" in str(model(image.clone().requires_grad_()).grad_fn):
            return "sigmoid"
    return None
