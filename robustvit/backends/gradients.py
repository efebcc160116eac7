"""The gradient of a loss by a batch of images, in any precision."""

import torch
from torch import Tensor

# Lifts small gradients above fp16's floor. A power of two, so that fp32 is unchanged by it.
GRADIENT_SCALE = 256.0


def input_gradient(loss: Tensor, x: Tensor, wanted: Tensor | None = None) -> Tensor:
    """Each row's gradient of its own loss. Rows that are not `wanted` get zeros."""
    gradient = None
    if loss.requires_grad:
        scale = torch.full_like(loss, GRADIENT_SCALE) * (1 if wanted is None else wanted)
        (gradient,) = torch.autograd.grad(loss, x, scale, allow_unused=True)
    # A model that cuts its gradient off is reported like one whose gradient is zero.
    return torch.zeros_like(x) if gradient is None else gradient.contiguous() / GRADIENT_SCALE
