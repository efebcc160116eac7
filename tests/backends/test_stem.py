import pytest
import torch
from torch import nn

from robustvit.backends.stem import fast_stem, find_stem


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(1, 16, 4, 2, 1),
        nn.Conv2d(3, 8, 7, 2, 3),
        nn.Conv2d(3, 64, (3, 2), (1, 2), 1, 2),
        nn.Conv2d(3, 6, 4, 4),
    ],
)
def test_the_gradient_is_torchs_own(layer):
    x = torch.rand(3, layer.in_channels, 17, 22, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).relu_().square().sum(), x)
    with fast_stem(layer):
        (found,) = torch.autograd.grad(layer(x).relu_().square().sum(), x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert find_stem(nn.Sequential(layer)) == "0" and "forward" not in vars(layer)
