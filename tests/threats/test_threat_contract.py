"""What every registered norm must do, against torch's own vector norms."""

import math

import pytest
import torch
from toys import seeded

from robustvit.threats.base import THREATS, norm_names
from robustvit.threats.budgets import largest_distance_within
from robustvit.threats.patch import Patch
from robustvit.utils.tensors import per_image

IMAGES = 0.3 + 0.4 * torch.rand(50, 3, 4, 5, generator=seeded(0))
NOISE = 2 * torch.rand(50, 3, 4, 5, generator=seeded(1)) - 1


@pytest.fixture(params=norm_names())
def norm(request):
    return THREATS[request.param]()


def length(change, norm):
    return torch.linalg.vector_norm(change.double().flatten(1), norm.order, dim=1)


def test_it_contains_what_is_within_the_budget_and_nothing_further(norm):
    unit = NOISE / per_image(length(NOISE, norm)).float()
    assert norm.contains(IMAGES + 0.1 * unit, IMAGES, 0.1).all()
    assert not norm.contains(IMAGES + 0.101 * unit, IMAGES, 0.1).any()
    assert norm.diameter(60) == pytest.approx(float(length(torch.ones(1, 60), norm)))


def test_projecting_and_random_starts_end_inside(norm):
    for x in (
        norm.project(IMAGES + NOISE, IMAGES, 0.2),
        norm.random_point(IMAGES, 0.2, NOISE, NOISE[:, 0, 0, 0].abs),
    ):
        assert length(x - IMAGES, norm).max() <= 0.2001 and 0 <= x.min() <= x.max() <= 1
        torch.testing.assert_close(norm.project(x, IMAGES, 0.2), x)
    radii = torch.linspace(0.01, 0.2, 50)
    projected = norm.project(IMAGES + NOISE, IMAGES, per_image(radii))
    torch.testing.assert_close(length(projected - IMAGES, norm).float(), radii, atol=1e-4, rtol=0)


def test_the_steepest_ascent_gains_the_dual_norm(norm):
    step = norm.steepest_ascent(NOISE)
    dual = math.inf if norm.order == 1 else 1 / (1 - 1 / norm.order)
    assert length(step, norm).tolist() == pytest.approx([1] * 50, abs=1e-5)
    torch.testing.assert_close((step * NOISE).sum((1, 2, 3)), NOISE.flatten(1).norm(dual, dim=1))


@pytest.mark.parametrize("other", norm_names())
def test_a_distance_that_counts_for_another_norms_budget_is_within_it(norm, other):
    limit = largest_distance_within(0.1, norm.name, other, 60)
    changes = torch.cat([NOISE.flatten(1), torch.ones(1, 60), torch.eye(60)])
    changes *= limit / length(changes, THREATS[other]).float()[:, None]
    assert length(changes, norm).max() == pytest.approx(0.1, rel=1e-4)


def test_a_patch_is_one_cell_of_its_grid():
    x = IMAGES[:2].clone()
    x[0, :, :2, :2], x[1, :, 1:3, :2] = 1, 1
    assert Patch(2).contains(x, IMAGES[:2], None).tolist() == [True, False]
