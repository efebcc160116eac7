"""A random model's figures, against the closed form of a linear model with Gaussian noise."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.utils.data import TensorDataset
from toys import Then, digit_dataset, hard_model, run_attack, seeded

import robustvit
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.gate import gate_failure
from robustvit.attacks.pgd import PGD
from robustvit.evaluation.probe import outputs as probe

NOISE = 0.5


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr(probe, "DRAWS_OF_A_RANDOM_MODEL", 8)
    generator = seeded(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).requires_grad_(False)
    model[1].weight.normal_(generator=generator)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    x = 0.2 + 0.6 * torch.rand(100, 1, 4, 4, generator=generator)
    lead, slope = model(x).diff().abs()[:, 0], model[1].weight.diff(dim=0).abs().sum()

    def expected(eps):
        return 100 * special.ndtr((lead - eps * slope).numpy() / (NOISE * 2**0.5)).mean()

    return model, TensorDataset(x, model(x).argmax(1)), expected


def noisy(model):
    return Then(model, lambda z: z + NOISE * torch.randn_like(z))


@pytest.mark.parametrize(
    "attack", ["fast", "fgsm", "pgd, step_size: 0.02", "apgd-t, steps: 10", "torchattacks:BIM"]
)
def test_every_figure_is_the_expected_accuracy(problem, attack):
    model, data, expected = problem
    name, _, more = attack.partition(",")
    Path("s.yaml").write_text(f'cells: [{{attack: "{name}", eps: [0.001/255, 0.05], {more}}}]')
    clean, tiny, real = robustvit.evaluate(noisy(model), data, "s.yaml").rows
    assert clean.accuracy == pytest.approx(expected(0), abs=2.5) and clean.accuracy < 95
    assert tiny.accuracy == pytest.approx(clean.accuracy, abs=0.1)
    assert real.accuracy == pytest.approx(expected(0.05), abs=2.5)
    assert real.accuracy < clean.accuracy - 15


def test_a_model_with_its_own_generator_loses_nothing_at_a_budget_near_zero(problem):
    model, data, expected = problem
    generator = np.random.default_rng(0)
    own = Then(model, lambda z: z + NOISE * torch.tensor(generator.normal(size=z.shape)).float())
    summary = robustvit.evaluate(own, data, "whitebox", only="pgd*", eps="0.001/255")
    for row in (*summary.rows, *summary.worst_cases):
        assert row.accuracy == pytest.approx(expected(0), abs=4)


def test_transfer_to_a_random_target_gives_its_expected_accuracy(problem):
    model, data, expected = problem
    Path("s.yaml").write_text("transfer: [{attack: fgsm, eps: 0.05}]")
    row = robustvit.evaluate(noisy(model), data, "s.yaml", surrogates=model).rows[1]
    assert row.accuracy == row.top1 == pytest.approx(expected(0.05), abs=2.5)


@pytest.mark.parametrize("source", ["torch", "own", "unreachable"])
def test_a_model_that_is_rarely_random_loses_nothing_to_luck_in_silence(problem, source):
    model, data, _ = problem
    own = np.random.default_rng(0)
    draws = iter(own.random(10**6) + (np.arange(10**6) < 200))  # no luck during the probes
    draw = {
        "torch": lambda n: torch.rand(n),
        "own": lambda n: torch.from_numpy(own.random(n)),
        "unreachable": lambda n: torch.from_numpy(np.fromiter(draws, float, n)),
    }[source]
    rare = Then(model, lambda z: z.where(draw(len(z))[:, None] > 0.01, -z))
    Path("s.yaml").write_text("cells: [{attack: pgd, eps: 0.001/255, steps: 30}]")
    summary = robustvit.evaluate(rare, data, "s.yaml")
    if source == "unreachable":
        assert "deterministic" in gate_failure(Conclusions(summary), 0)
    else:
        assert summary.rows[1].accuracy > 97


def test_expectation_over_transformation_sees_through_a_noisy_gradient(monkeypatch):
    def noisy(x):
        return x + 3 * torch.randn_like(x) * (x - x.detach()) + 0.01 * torch.randn_like(x)

    torch.manual_seed(0)
    problem = (
        PGD(eps=0.2, step_size=0.03),
        Then(hard_model(), before=noisy),
        *digit_dataset(300).tensors,
    )
    averaged = run_attack(*problem).fooled.sum()
    monkeypatch.setattr(probe, "DRAWS_OF_A_RANDOM_MODEL", 1)
    assert averaged > run_attack(*problem).fooled.sum() + 10
