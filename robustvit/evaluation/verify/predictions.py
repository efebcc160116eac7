"""What a batch of logits says about its images."""

from torch import Tensor


def is_correct(logits: Tensor, label: Tensor) -> Tensor:
    return (logits.argmax(1) == label) & is_usable(logits)


def is_usable(logits: Tensor) -> Tensor:
    # A logit of -inf is how a model rules a class out.
    return logits.amax(1).isfinite()
