"""Smoothed gradients, against the closed forms of their slopes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import CPU, seeded

from robustvit.attacks.multi_round import Route
from robustvit.backends.smoothing import smoothed
from robustvit.config.preprocessing import Preprocessing
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.models.classifier import Classifier


def relu_in_place(z):
    z = z.clone()
    z.relu_()
    return z


def output_and_slope(function, z, width=0.5, outputs=1):
    z = z.clone().requires_grad_()
    y = smoothed(function, width, outputs)(z)
    return y.detach(), torch.autograd.grad(y.sum(), z)[0]


@pytest.mark.parametrize(
    "relu",
    [torch.relu, lambda z: F.relu(z * 1, inplace=True), relu_in_place, lambda z: z.clamp(min=0)],
)
def test_a_relu_keeps_its_output_and_its_slope_becomes_a_ramp(relu):
    z = torch.tensor([[-3.0, -0.5, 0.0, 0.5, 6.0]])  # 2 from zero on average, so the ramp is ±1
    y, slope = output_and_slope(relu, z)
    assert torch.equal(y, z.relu())
    assert slope[0].tolist() == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=1e-3)


@pytest.mark.parametrize("activation", [F.gelu, F.silu, torch.tanh, F.hardswish, F.leaky_relu])
def test_a_slope_is_the_mean_of_the_true_ones_around_it_whatever_the_other_images(activation):
    z = torch.randn(3, 2, 4, 4, generator=seeded(0))
    reach = 0.5 * z.abs().mean((2, 3), keepdim=True).maximum(z.abs().mean((1, 2, 3), keepdim=True))
    around = (z + reach * torch.linspace(-1, 1, 2001).view(-1, 1, 1, 1, 1)).requires_grad_()
    expected = torch.autograd.grad(activation(around).sum(), around)[0].mean(0)
    torch.testing.assert_close(output_and_slope(activation, z)[1], expected, atol=3e-3, rtol=0)
    torch.testing.assert_close(
        output_and_slope(activation, z[:1])[1], expected[:1], atol=3e-3, rtol=0
    )


def test_rounding_gets_the_slope_1_and_the_scores_keep_their_own():
    z = torch.randn(2, 5, generator=seeded(0))
    y, slope = output_and_slope(lambda z: (4 * z).round() / 4, z)
    assert torch.equal(y, (4 * z).round() / 4) and slope.eq(1).all()
    assert torch.equal(output_and_slope(torch.relu, z, outputs=5)[1], (z > 0).float())


def test_the_tuned_back_end_smooths_as_the_reference_does():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 12 * 12, 10))
    model = PreparedModel(
        Classifier(network.eval().requires_grad_(False), Preprocessing((16, 16))), CPU
    )
    x, tuned = (
        torch.rand(4, 3, 16, 16, requires_grad=True),
        model.passes.select(False, gradient=True),
    )
    ours, reference, exact = (
        model.gradient(
            model(x, model.gradients.for_search(chosen, Route(smoothing=width)))[:, 0], x
        )
        for chosen, width in ((tuned, 1.0), (model.passes.reference, 1.0), (tuned, 0.0))
    )
    assert tuned is not model.passes.reference and (ours - exact).norm() > 0.1 * exact.norm()
    assert (ours - reference).norm() < 1e-3 * reference.norm()
