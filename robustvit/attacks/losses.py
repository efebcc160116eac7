"""Per-image losses. Each rises as the model gets closer to a mistake."""

import torch
from torch import Tensor


def logit_of(logits: Tensor, label: Tensor) -> Tensor:
    """Each row's logit for its class in `label`."""
    return logits.gather(1, label[:, None])[:, 0]


def without(logits: Tensor, label: Tensor) -> Tensor:
    """The logits, with each row's class in `label` set to -inf."""
    return logits.scatter(1, label[:, None], -torch.inf)


def log_odds(logits: Tensor, label: Tensor) -> Tensor:
    """Cross-entropy without its saturation.

    Cross-entropy is softplus of this, so both order points alike and their gradients point the
    same way. Only this one keeps its gradient when the softmax rounds to 1.
    """
    return without(logits, label).logsumexp(1) - logit_of(logits, label)


def log_odds_slope(logits: Tensor, label: Tensor) -> Tensor:
    """The gradient of `log_odds` by the logits."""
    index = label.unsqueeze(1)
    return logits.scatter(1, index, -torch.inf).softmax(1).scatter_(1, index, -1.0)


def margin(logits: Tensor, label: Tensor) -> Tensor:
    """How far the best wrong class is ahead of the true one. It is positive at a mistake."""
    return without(logits, label).amax(1) - logit_of(logits, label)


def targeted_dlr(logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
    """The difference of logits ratio, toward the class `target`. It needs four classes."""
    lead = logit_of(logits, target) - logit_of(logits, label)
    if logits.shape[1] < 4:
        return lead
    top = logits.topk(4, dim=1).values
    return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)
