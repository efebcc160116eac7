"""Carlini and Wagner's attack, against torchattacks and closed forms."""

import pytest
import torch
import torchattacks
from torch.utils.data import TensorDataset
from toys import (
    Then,
    fooled_by,
    hard_model,
    held_out_digits,
    linear_problem,
    run_attack,
    suite_file,
)

import robustvit
from robustvit.attacks.cw import CW
from robustvit.attacks.losses import margin


def test_cw_follows_torchattacks_image_by_image():
    model = Then(hard_model(), lambda logits: logits + 100)  # its oracle needs positive logits
    x, y = held_out_digits(60)
    peer = torchattacks.CW(model, c=1, kappa=0, steps=9, lr=0.08)
    expected = torch.cat([peer(x[i : i + 1], y[i : i + 1]) for i in range(len(x))])
    found = run_attack(CW(steps=9, learning_rate=0.08), model, x, y)
    assert torch.equal(found.fooled, fooled_by(expected, model, x, y))
    # It keeps its smallest success and we our first, which is usually the same point.
    same = (found.image - expected).flatten(1).abs().amax(1) < 1e-4
    assert same[found.fooled].float().mean() > 0.8


def test_cw_never_beats_the_distance_to_a_hyperplane_and_comes_near_it():
    model, x, y = linear_problem(50, classes=2)
    x = x * 0.4 + 0.3
    logits = model(x).detach()
    y = logits.argmax(1)
    shortest = (logits[:, 0] - logits[:, 1]).abs() / (
        model[1].weight[0] - model[1].weight[1]
    ).norm()
    found = run_attack(CW(steps=400, learning_rate=0.001), model, x, y)
    ratio = (found.image - x).flatten(1).norm(dim=1) / shortest
    assert found.fooled.all()
    assert ratio.min() > 0.999
    assert ratio.median() < 1.4  # Adam moves like a sign step, which is 1.25 times as long


def test_cw_is_as_strong_on_negative_logits():
    x, y = held_out_digits(100)
    attack = CW(steps=9, learning_rate=0.08)
    plain = run_attack(attack, hard_model(), x, y)
    shifted = run_attack(attack, Then(hard_model(), lambda z: z - 100), x, y)
    assert 20 < plain.fooled.sum() < 100
    assert torch.equal(shifted.fooled, plain.fooled)


def test_cw_moves_pixels_that_are_exactly_0_or_1():
    model, x, _ = linear_problem(20, classes=2)
    x = x.round()
    found = run_attack(CW(steps=200, learning_rate=0.1, c=10), model, x, model(x).argmax(1))
    assert found.fooled.all()


def test_cw_reports_the_distance_of_its_successes(tmp_path):
    suite = suite_file(tmp_path, "cells: [{id: cw, attack: cw, steps: 9, learning_rate: 0.08}]")
    x, y = held_out_digits(60)
    found = run_attack(CW(steps=9, learning_rate=0.08), hard_model(), x, y)
    flipped = found.fooled & (hard_model()(x).argmax(1) == y)
    expected = (found.image - x)[flipped].flatten(1).norm(dim=1).quantile(0.5)
    result = robustvit.evaluate(hard_model(), TensorDataset(x, y), suite).rows[1]
    assert result.median_distance == pytest.approx(float(expected), rel=1e-4)


def test_cw_goes_on_until_it_is_wrong_by_kappa():
    model, x, y = linear_problem()
    margins = [
        margin(model(run_attack(CW(steps=100, kappa=kappa), model, x, y).image), y)
        for kappa in (0, 3)
    ]
    assert margins[0].median() < 1 and margins[1].min() >= 3
