"""AutoAttack, against the official one and closed forms."""

import pyautoattack
import pytest
import torch
from torch.utils.data import TensorDataset
from toys import (
    fooled_by,
    linear_problem,
    linear_robust,
    run_attack,
    run_cells,
)

import robustvit
from robustvit.attacks.autoattack import AutoAttack

EPS, STEP = 0.15, 0.02


def test_autoattack_leaves_the_images_that_the_official_one_leaves(problem):
    model, x, y = (problem[0], problem[1][:150], problem[2][:150])
    official = pyautoattack.AutoAttack(model, eps=EPS, seed=0)
    peer = fooled_by(official.run_standard_evaluation(x, y)[0], model, x, y)
    assert (run_attack(AutoAttack(eps=EPS), model, x, y).fooled != peer).sum() <= 1


@pytest.mark.parametrize("classes", [3, 5, 10])
def test_autoattack_reaches_the_closed_form_with_many_classes(classes):
    model, x, y = linear_problem(100, classes)
    expected = linear_robust(model, x, y, 0.01)
    assert 0.2 < expected.float().mean() < 0.8
    found = run_attack(AutoAttack(eps=0.01, steps=20, queries=20), model, x, y)
    assert torch.equal(~found.fooled, expected)


def test_the_official_suite_gives_pyautoattacks_figure():
    model, x, y = linear_problem(8, classes=3)
    summary = robustvit.evaluate(model, TensorDataset(x, y), "autoattack-official", eps=0.02)
    assert 0 < summary.rows[1].correct == linear_robust(model, x, y, 0.02).sum() < 8


@pytest.mark.parametrize("size", [(24, 32), (32, 24), (14, 14), (4, 9)])
def test_l2_autoattack_runs_on_any_shape(size):
    model, x, y = linear_problem(6, shape=(3, *size))
    cell = "{attack: autoattack-l2, steps: 2, queries: 30, eps: 0.05}"
    row = run_cells(cell, model, TensorDataset(x, y)).rows[1]
    assert row.errors == 0 and row.correct > 0  # the survivors went through Square
