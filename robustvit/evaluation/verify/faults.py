"""Why an image may have no trustworthy verdict. Tensors hold a fault as its index in `FAULTS`."""

from torch import Tensor

FAULTS = ("", "zero gradient", "gradient not finite", "output not finite", "point out of bounds")
ZERO_GRADIENT, BAD_GRADIENT, BAD_OUTPUT, OUT_OF_BOUNDS = 1, 2, 3, 4


def lacks_gradient(fault: Tensor) -> Tensor:
    return (fault == ZERO_GRADIENT) | (fault == BAD_GRADIENT)


def can_be_robust(fault: Tensor) -> Tensor:
    """A missing gradient stops the attack, but is no mistake of the model's."""
    return (fault == 0) | lacks_gradient(fault)
