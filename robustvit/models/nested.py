"""What Nested Co-teaching produces: two networks that vote with their leading features."""

from typing import Any

import torch
from torch import Tensor, nn

from robustvit.models.timm_internals import features


class NestedPair(nn.Module):
    kept_features: Tensor

    def __init__(self, first: Any, second: Any) -> None:
        super().__init__()
        self.nets: Any = nn.ModuleList([first, second])
        self.register_buffer("kept_features", torch.tensor(first.num_features))

    def forward(self, x: Tensor) -> Tensor:
        first, second = (nested_logits(n, features(n, x), self.kept_features) for n in self.nets)
        return (first + second) / 2


def nested_logits(net: Any, found: Tensor, kept: Tensor) -> Tensor:
    """The head on the first `kept` features, which are not rescaled."""
    pooled = net.forward_head(found, pre_logits=True)
    leading = torch.arange(pooled.shape[1], device=pooled.device) < kept
    return net.get_classifier()(pooled * leading)
