"""Defences that add nothing score as the bare model does, and sound models raise no flag."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from toys import Then, decision, digit_dataset, hard_model, linear_problem, linear_robust, seeded

import robustvit
from robustvit import RobustvitError
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.gate import gate_failure
from robustvit.reporting.verdict import verdict

EPS = 0.15


def stairs(x):
    return ((x * 64).floor() + torch.sigmoid(200 * (x * 64 % 1 - 0.5))) / 64


def between_extremes(x):
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return ((x - low) / (high - low) * 255).round() / 255 * (high - low) + low


def as_numpy(x):
    return torch.from_numpy(x.detach().numpy().round(3))


def is_on_grid(x):
    return ((255 * x).round() - 255 * x).abs().amax((1, 2, 3), keepdim=True) < 1e-3


def mirrored(model):
    """The same function of mirrored images, with a convolution first."""
    first = nn.Conv2d(1, 64, 8)
    first.weight.data, first.bias.data = (
        model[1].weight.data.view(64, 1, 8, 8).flip(3),
        model[1].bias.data,
    )
    return nn.Sequential(first, nn.Flatten(), *model[2:])


class WithoutGradients(Then):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class Opaque(nn.Module):
    """A linear model that shows no layer, as one behind an interface would."""

    def __init__(self, model, after=lambda z: z):
        super().__init__()
        self.weight, self.bias = (each.detach().numpy() for each in model.parameters())
        self.after = after

    def forward(self, x):
        return self.after(torch.from_numpy(x.flatten(1).numpy() @ self.weight.T + self.bias))


DEFENCES = {
    "rounding": lambda m: Then(m, before=lambda x: (x * 255).round() / 255),
    "numpy": lambda m: Then(m, before=lambda x: torch.from_numpy(x.numpy().round(3))),
    "staircase": lambda m: Then(m, before=stairs),
    "two pixels": lambda m: Then(m, before=between_extremes),
    "reversed": lambda m: Then(m, before=lambda x: 2 * x.detach() - x),
    "shattered": lambda m: Then(m, before=lambda x: x + 1e-3 * torch.sin(1e4 * x)),
    "no_grad": WithoutGradients,
    "hidden sigmoid": lambda m: Then(m, lambda z: z[:, :, None].sigmoid().flatten(1)),
    "small logits": lambda m: Then(m, lambda z: z * 0.01 + 0.5),
    "rounded scores": lambda m: Then(m, lambda z: z.softmax(1).round(decimals=2)),
    "detached scores": lambda m: Then(m, torch.Tensor.detach),
    "one-hot": lambda m: Then(m, decision),
    "whole numbers inside": lambda m: Then(
        m[2:], before=lambda x: (64 * m[:2](x)).round().int() / 64
    ),
    "mirrored": lambda m: Then(mirrored(m), before=lambda x: as_numpy(x).flip(3)),
    "one member": lambda m: Then(nn.Identity(), lambda x: 0.3 * m(x) + 0.7 * m(as_numpy(x))),
    "votes": lambda m: Then(
        nn.Identity(), lambda x: sum(decision(m(x * f)) for f in (1, 0.999, 0.998))
    ),
    "off the grid": lambda m: Then(m, before=lambda x: x.where(is_on_grid(x), x.detach())),
    "both ends": lambda m: Then(m, decision, lambda x: (x * 255).round() / 255),
}


def mean_of_two(model):
    return Then(nn.Identity(), lambda x: (model(x) + model(x.roll(1, 3) * 0.1 + 0.9 * x)) / 2)


SOUND = {
    "bare": lambda m: m,
    "normalised": lambda m: Then(m, before=lambda x: (x - 0.01) / 0.98),
    "blurred": lambda m: Then(m, before=lambda x: 0.8 * x + 0.2 * F.avg_pool2d(x, 3, 1, 1)),
    "resized": lambda m: Then(m, before=lambda x: F.avg_pool2d(F.interpolate(x, 16), 2)),
    "straight through": lambda m: Then(m, before=lambda x: x + (x.round(decimals=2) - x).detach()),
    "log softmax": lambda m: Then(m, lambda z: z.log_softmax(1)),
    "temperature": lambda m: Then(m, lambda z: z / 2.5),
    "ensemble": mean_of_two,
}


@cache
def bare_count():
    return robustvit.evaluate(hard_model(), digit_dataset(60), eps=EPS).rows[1].correct


def flags(summary):
    return {check for _, check in Conclusions(summary).flags}


@pytest.mark.parametrize("name", DEFENCES)
def test_a_useless_defence_is_flagged_and_scores_as_the_bare_model(name, few_queries):
    summary = robustvit.evaluate(DEFENCES[name](hard_model()), digit_dataset(60), eps=EPS)
    assert 10 < bare_count() < 50 and abs(summary.rows[1].correct - bare_count()) <= 2
    assert not summary.rows[1].errors and gate_failure(Conclusions(summary), 0) is None
    # A member that repeats the other adds nothing to the gradient's direction.
    assert ("gradient-predicts-change" in flags(summary)) == (name != "one member")


def test_a_member_without_a_gradient_is_found_although_small_steps_are_as_predicted():
    first, x, _ = linear_problem(60)
    second = linear_problem(seed=5)[0]
    both = nn.Sequential(nn.Flatten(), nn.Linear(108, 10))
    both[1].weight.data, both[1].bias.data = (
        first[1].weight.data + 1.5 * second[1].weight.data,
        first[1].bias.data + 1.5 * second[1].bias.data,
    )
    split = Then(nn.Identity(), lambda x: first(x) + 1.5 * second(torch.tensor(x.tolist())))
    y = both(x).argmax(1)
    summary = robustvit.evaluate(split, TensorDataset(x, y), eps=0.01)
    assert np.array_equal(summary.shown("Then", "fast-0.01"), linear_robust(both, x, y, 0.01))
    assert flags(summary) == {"gradient-predicts-change"}


def test_one_image_at_a_time_gives_the_same_diagnosis(few_queries):
    for model, count in ((DEFENCES["staircase"](hard_model()), 1), (hard_model(), 0)):
        summary = robustvit.evaluate(model, digit_dataset(8), eps="1/255", batch_size=1)
        assert len(flags(summary)) == count


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_raises_no_flag_and_gets_no_other_cell(name):
    model = SOUND[name](hard_model())
    summary = robustvit.evaluate(model, digit_dataset(30), "whitebox", only="pgd7-8")
    assert not flags(summary) and [row.cell for row in summary.rows] == ["clean", "pgd7-8"]


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "resnet18"])
def test_a_librarys_network_raises_no_flag(name):
    torch.manual_seed(0)
    sizes = {"img_size": 32, "depth": 2} if "deit" in name else {}
    model = timm.create_model(name, num_classes=3, **sizes).eval()
    x = torch.rand(16, 3, 32, 32, generator=seeded(0))
    data = TensorDataset(x, model(x).argmax(1))
    options = {"only": "fgsm-4", "mean": 0, "std": 1, "size": 32, "allow_chance": True}
    assert not flags(robustvit.evaluate(model, data, "whitebox", **options))


def test_the_papers_cell_keeps_its_figure_and_the_headline_and_the_gate_take_the_adaptive_one():
    targets = [hard_model(), DEFENCES["rounding"](hard_model())]
    summary = robustvit.evaluate(targets, digit_dataset(60), "whitebox", only="pgd7*", eps=EPS)
    clean, plain, adaptive = (summary["Then", c] for c in ("clean", "pgd7-0.15", "adaptive-0.15"))
    assert plain.correct > clean.correct - 8 and abs(adaptive.correct - bare_count()) <= 2
    conclusions = Conclusions(summary)
    assert f"{adaptive.accuracy:.1f}% at its lowest" in verdict(conclusions)[1]
    assert not {row.verdict for row in conclusions.comparisons} & {"better", "worse"}
    lowest = min(row.accuracy for row in summary.rows)
    assert gate_failure(conclusions, lowest) is None and "under" in gate_failure(
        conclusions, lowest + 5
    )
    with (summary.folder / "audit.csv").open() as file:
        details = {(row["target"], row["check"]): row["detail"] for row in csv.DictReader(file)}
    assert " by " in details["Then", "gradient-predicts-change"]


def test_a_cell_without_a_budget_fails_the_gate_on_a_model_that_misleads():
    summary = robustvit.evaluate(
        DEFENCES["small logits"](hard_model()), digit_dataset(), "whitebox", only="cw-10"
    )
    assert "gradient-predicts-change" in gate_failure(Conclusions(summary), 0)


def test_an_image_with_a_zero_gradient_is_not_counted_as_fooled():
    model, x, y = linear_problem(40)
    x[:5] = 0  # no change within the budget gets these past the threshold
    accuracy_rows = Then(model, before=lambda x: (x - 0.1).relu())
    y = accuracy_rows(x).argmax(1)
    for suite, only in (("whitebox", "pgd7*"), ("fast", "*")):
        summary = robustvit.evaluate(accuracy_rows, TensorDataset(x, y), suite, eps=0.05, only=only)
        row = summary.rows[1]
        assert summary.shown(row.target, row.cell)[:5].all() and not flags(summary)
        assert row.correct < 40


@pytest.mark.parametrize("after", [lambda z: z, decision], ids=["scores", "labels"])
def test_a_model_that_shows_no_layer_falls_to_a_stand_in(after):
    Path("s.yaml").write_text("cells: [{id: f, attack: fast, eps: 0.01, queries: 2}]")
    model, x, y = linear_problem(40)
    run = [Opaque(model, after), TensorDataset(x, y), "s.yaml"]
    expected = linear_robust(model, x, y, 0.01).numpy()
    guided = robustvit.evaluate(*run, stand_in=model, out="run")
    assert np.array_equal(guided.shown("Opaque", "f"), expected)
    alone = robustvit.evaluate(*run)
    assert alone.rows[1].correct > expected.sum()
    assert gate_failure(Conclusions(alone), 0) and not gate_failure(Conclusions(guided), 0)
    assert "by the stand-in" in Path("run/report.md").read_text()
    with pytest.raises(RobustvitError, match="another stand-in"):
        robustvit.evaluate(*run, out="run")


def test_a_stand_in_of_no_use_is_refused():
    model, x, y = linear_problem(40)
    with pytest.raises(RobustvitError, match="gives no gradient"):
        robustvit.evaluate(model, TensorDataset(x, y), stand_in=Opaque(model))
    with pytest.raises(RobustvitError, match="has no use"):
        robustvit.evaluate(model, TensorDataset(x, y), "blackbox-query", stand_in=model)
