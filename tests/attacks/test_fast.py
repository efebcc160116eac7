"""`fast` against closed forms, certificates and AutoAttack's verdicts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import (
    Then,
    digit_dataset,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    outcome_rows,
    run_attack,
    seeded,
)

import robustvit
from robustvit.attacks import fast
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.fast import Fast
from robustvit.data.source import DataSource


def linear_model(classes, generator):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes)).requires_grad_(False)
    model[1].weight.normal_(generator=generator)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    return model


@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.008, 1), ("l2", 0.05, 2)])
def test_it_gives_a_linear_models_closed_form(classes, norm, eps, dual):
    generator = seeded(classes)
    model, x = linear_model(classes, generator), torch.rand(80, 1, 8, 8, generator=generator)
    x = 0.25 + x / 2  # so that the pixel range plays no part
    logits, weight = model(x), model[1].weight
    y = logits.argmax(1)
    slopes = (weight[None] - weight[y][:, None]).norm(dual, dim=2)
    distance = ((logits.amax(1, keepdim=True) - logits) / slopes).nan_to_num(torch.inf).amin(1)
    found = run_attack(Fast(eps=eps, norm=norm), model, x, y)
    assert 3 < found.fooled.sum() < 77 and torch.equal(found.fooled, distance < eps)
    assert (model(found.image).argmax(1) != y).equal(found.fooled)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 0.7)])
def test_it_fools_all_that_autoattack_fools_in_far_fewer_passes(norm, eps):
    x, y = held_out_digits(60)
    ours = run_attack(Fast(eps=eps, norm=norm), hard_model(), x, y)
    theirs = run_attack(AutoAttack(eps=eps, norm=norm, queries=300), hard_model(), x, y)
    assert 10 < theirs.fooled.sum() < 55 and not (theirs.fooled & ~ours.fooled).any()
    assert 4 * ours.passes.sum() < theirs.passes.sum()


def test_no_outcome_depends_on_the_batch_or_on_the_other_images(monkeypatch):
    x, y = held_out_digits(40)
    together = run_attack(Fast(eps=0.15), hard_model(), x, y)
    monkeypatch.setattr(fast, "MAX_VALUES", 64 * 25)
    apart = run_attack(Fast(eps=0.15), hard_model(), x[:25], y[:25], batch_size=7)
    assert torch.equal(apart.fooled, together.fooled[:25])
    assert torch.equal(apart.passes, together.passes[:25]) and len(apart.passes.unique()) > 5


def test_it_crosses_a_threshold_that_leaves_no_gradient():
    model, x, y = linear_problem(30)
    x = (x > 0.5) * 0.9 + 0.05
    thresholded = Then(model, before=lambda x: (x - 0.3).relu() - (x - 0.7).relu())
    y = thresholded(x).argmax(1)
    inside = thresholded.before(x)
    # A pixel gets 0.05 past the threshold, and only inward.
    best = torch.where(x < 0.5, inside + 0.05, inside - 0.05)
    weight = model[-1].weight.detach()
    gains = (
        ((weight[None] - weight[y][:, None]) * (best - inside).flatten(1)[:, None]).relu().sum(2)
    )
    logits = thresholded(x).detach()
    expected = (logits + gains).argmax(1) != y
    found = run_attack(Fast(eps=0.3, queries=1), thresholded, x, y)
    assert expected.sum() > 5 and torch.equal(found.fooled, expected)


def test_budgets_share_their_successes_and_each_gives_the_closed_form():
    model, x, y = linear_problem(50)
    budgets = (0.005, 0.01, 0.02)
    summary = robustvit.evaluate(model, TensorDataset(x, y), eps=budgets)
    expected = [linear_robust(model, x, y, eps).numpy() for eps in budgets]
    cells = [summary.verdicts[row.target, row.cell] for row in summary.rows[1:]]
    assert all(
        np.array_equal(cell.robust, each) for cell, each in zip(cells, expected, strict=True)
    )
    assert (~expected[0]).any() and not cells[2].passes[~expected[1]].any()


def test_the_command_runs_it_when_no_suite_is_named(command, digits_checkpoint):
    status, out, _ = command("attack --limit 10 --out run --target", digits_checkpoint)
    assert status == 0 and "fast-4" in out
    assert {row["cell"] for row in outcome_rows(Path("run"))} == {"clean", "fast-4"}


def test_a_norm_can_be_a_parameter_or_a_part_of_the_name():
    Path("s.yaml").write_text(
        "cells: [{id: a, attack: pgd, norm: L2, eps: 1.5}, {id: b, attack: pgd-l2, eps: 1.5}]"
    )
    _, first, second = robustvit.evaluate(hard_model(), digit_dataset(), "s.yaml").rows
    assert (first.attack, first.norm, first.correct) == ("pgd-l2", "l2", second.correct)
    Path("s.yaml").write_text("cells: [{attack: pgd-l2, norm: linf, eps: 0.1}]")
    with pytest.raises(robustvit.RobustvitError, match="name says l2"):
        robustvit.evaluate(hard_model(), digit_dataset(), "s.yaml")


@pytest.mark.parametrize("name", ["mnist_cnn_a_adv", "cifar_kw_8px"])
def test_on_others_models_it_leaves_no_more_than_autoattack_and_every_certified_image(
    shared_data, monkeypatch, name
):
    zoo, n = shared_data / "zoo", 200
    monkeypatch.syspath_prepend(zoo)
    known = json.loads((zoo / "autoattack.json").read_text())[name]
    images = DataSource(zoo / known["data"]).open().subset(range(n))
    summary = robustvit.evaluate(f"zoo:{name}", images, eps=known["eps"], split="all")
    row = summary.rows[1]
    left = summary.shown(row.target, row.cell)
    certified = json.loads((zoo / "certified.json").read_text()).get(name, [])
    assert left[[at for at in certified if at < n]].all() and not row.errors
    assert not (left & (np.array(list(known["robust"][:n])) == "0")).any()


def test_rounding_does_not_put_a_tiny_l2_budget_out_of_bounds():
    model, x, y = linear_problem(20, shape=(3, 32, 32))
    assert not run_attack(Fast(eps=1e-3, norm="l2"), model, x, y).fault.any()


def test_fast_reaches_the_closed_form():
    model, x, y = linear_problem(100)
    assert torch.equal(
        ~run_attack(Fast(eps=0.01), model, x, y).fooled, linear_robust(model, x, y, 0.01)
    )
