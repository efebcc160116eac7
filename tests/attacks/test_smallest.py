import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from toys import (
    Then,
    linear_problem,
    linear_robust,
    nearest_boundary,
    run_attack,
)

import robustvit
from robustvit.attacks.smallest import Smallest


@pytest.mark.parametrize("attack", [Smallest(), Smallest(norm="l2")], ids=["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10])
def test_every_smallest_perturbation_is_within_two_percent_of_the_closed_form(attack, classes):
    model, x, y = linear_problem(60, classes)
    found = run_attack(attack, model, x, y)
    ours = (found.image - x).flatten(1).norm(torch.inf if attack.norm == "linf" else 2, dim=1)
    ratio = ours / nearest_boundary(model, x, y, attack.norm)
    assert found.fooled.all() and 0.995 < ratio.min() <= ratio.max() < 1.02


def test_the_curve_gives_the_closed_form_accuracy_at_each_budget():
    model, x, y = linear_problem(100)
    summary = robustvit.evaluate(model, TensorDataset(x, y), "curve")
    smallest = summary.shown("Sequential", "smallest-linf")
    for eps in (0.002, 0.01, 0.03):
        assert abs((smallest > eps).sum() - int(linear_robust(model, x, y, eps).sum())) <= 1
    assert "Accuracy against the budget" in (summary.folder / "report.md").read_text()


def test_it_takes_the_way_around_a_masked_gradient():
    model, x, y = linear_problem(20)
    masked = Then(model, before=lambda x: torch.from_numpy(x.detach().numpy().round(3)))
    summary = robustvit.evaluate(masked, TensorDataset(x, y), "curve", only="smallest-l2")
    ratio = summary.shown("Then", "smallest-l2") / nearest_boundary(model, x, y, "l2").numpy()
    assert np.median(ratio) < 1.1
