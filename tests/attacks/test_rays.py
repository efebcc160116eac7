"""RayS, against a linear model's closed form."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import Then, decision, digit_dataset, hard_model, run_attack, seeded

import robustvit
from robustvit.attacks.rays import RayS


def test_it_comes_near_the_closed_form_from_decisions_alone():
    generator = seeded(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).requires_grad_(False)
    model[1].weight.normal_(generator=generator)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    x = 0.3 + 0.4 * torch.rand(100, 1, 4, 4, generator=generator)
    logits, eps = model(x), 0.03
    distance = logits.diff().abs()[:, 0] / model[1].weight.diff(dim=0).abs().sum()
    found = run_attack(RayS(eps=eps, queries=300), Then(model, decision), x, logits.argmax(1))
    assert found.fooled[distance < 0.97 * eps].all() and not found.fooled[distance > eps].any()
    assert 20 < found.fooled.sum() < 80 and not found.fault.any()
    assert (found.image - x).abs().max() == pytest.approx(eps, abs=1e-6)


def test_a_model_that_gives_only_labels_gets_it_in_place_of_square():
    blunt, data = Then(hard_model(), decision), digit_dataset(60)
    options = {"eps": 0.25, "only": "square-500*"}
    summary = robustvit.evaluate(blunt, data, "blackbox-query", **options)
    direct = run_attack(RayS(eps=0.25, queries=500), blunt, *data.tensors)
    assert summary.rows[1].correct == (~direct.fooled).sum() < 15
    assert "RayS ran in place of Square" in (summary.folder / "report.md").read_text()


def test_the_suite_runs_it():
    x, y = digit_dataset(20).tensors
    summary = robustvit.evaluate(hard_model(), TensorDataset(x, y), "label-only", eps=0.5)
    assert [(row.attack, row.correct) for row in summary.rows[1:]] == [("rays", 0)]
