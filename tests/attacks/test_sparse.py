"""L1 and L0 on a linear model, where the best change takes the largest weights first."""

import pytest
import torch
from torch.utils.data import TensorDataset
from toys import linear_problem

import robustvit


def exact(model, x, y):
    """Each image's smallest L1 and L0 distance."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    lead, pixels = weight[None] - weight[y][:, None], x.flatten(1)[:, None]
    gap = (logits.gather(1, y[:, None]) - logits)[:, :, None]
    room = torch.where(lead > 0, 1 - pixels, pixels)
    l0 = ((lead.abs() * room).sort(2, descending=True).values.cumsum(2) < gap).sum(2) + 1.0
    slope, order = lead.abs().sort(2, descending=True)
    gain = slope * room.gather(2, order)
    l1 = ((gap - gain.cumsum(2) + gain).clamp(min=0).minimum(gain) / slope).sum(2)
    return [each.scatter(1, y[:, None], torch.inf).amin(1).numpy() for each in (l1, l0)]


def test_the_sparse_curves_are_near_the_closed_form():
    model, x, y = linear_problem(60)
    l1, l0 = exact(model, x, y)
    summary = robustvit.evaluate(model, TensorDataset(x, y), "curve-sparse")
    ratio = summary.shown("Sequential", "smallest-l1") / l1
    assert ratio.min() > 0.995 and ratio.mean() < 1.02
    extra = summary.shown("Sequential", "smallest-l0") - l0
    assert extra.min() == 0 and extra.mean() < 0.2


@pytest.mark.parametrize("name", ["apgd-l1", "fast-l1"])
def test_an_attack_in_l1_leaves_just_the_images_that_are_robust(name):
    model, x, y = linear_problem(100, classes=2)
    robust = torch.from_numpy(exact(model, x, y)[0] > 1.5)
    found = robustvit.attack(model, x, y, name, eps=1.5, seed=0)
    left = model(found).argmax(1) == y
    assert (found - x).flatten(1).norm(1, dim=1).max() <= 1.5001
    assert left[robust].all() and 10 < robust.sum() <= left.sum() <= robust.sum() + 1 < 90
