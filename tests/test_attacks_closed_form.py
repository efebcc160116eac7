"""Attacks against what mathematics says: linear models, bounds, and published schedules."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from toys import (
    Then,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    run_attack,
    seeded,
)

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.bim import BIM
from robustvit.attacks.cw import CW
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.fast import Fast
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.losses import log_odds
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.randomness import uniform
from robustvit.attacks.square import Square
from robustvit.attacks.targeted import TargetedPGD

EPS = 0.02


def bounded_attacks(eps):
    return [
        FGSM(eps=eps),
        BIM(eps=eps, steps=4, step_size=0.2),
        PGD(eps=eps, steps=4, step_size=0.2),
        MI(eps=eps, steps=4, step_size=0.2),
        Square(eps=eps, queries=12),
        APGD(eps=eps, steps=8),
        TargetedAPGD(eps=eps, steps=5, rivals=2),
        TargetedFAB(eps=eps, steps=3, rivals=2),
        TargetedPGD(eps=eps, steps=4, step_size=0.2),
        Fast(eps=eps, steps=4, later_steps=2, rivals=2),
        AutoAttack(eps=eps, steps=3, rivals=2, queries=5),
    ]


def name(attack):
    return attack.name


@pytest.mark.parametrize(
    "attack",
    [FGSM(eps=EPS), BIM(eps=EPS), PGD(eps=EPS), MI(eps=EPS), APGD(eps=EPS), TargetedAPGD(eps=EPS)],
    ids=name,
)
def test_two_class_linear_model_reaches_the_closed_form(attack):
    model, x, y = linear_problem(200, classes=2)
    expected = linear_robust(model, x, y, EPS)
    assert 0.2 < expected.float().mean() < 0.8
    assert torch.equal(~run_attack(attack, model, x, y).fooled, expected)


@pytest.mark.parametrize("classes", [3, 5, 10])
def test_autoattack_reaches_the_closed_form_with_many_classes(classes):
    model, x, y = linear_problem(100, classes)
    expected = linear_robust(model, x, y, 0.01)
    assert 0.2 < expected.float().mean() < 0.8
    found = run_attack(AutoAttack(eps=0.01, steps=20, queries=20), model, x, y)
    assert torch.equal(~found.fooled, expected)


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


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    eps=st.sampled_from([0.0, 1e-4, 4 / 255, 0.031, 0.3, 1.0]),
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 7), st.integers(1, 7)),
    classes=st.integers(2, 6),
    seed=st.integers(0, 1000),
    transfer=st.booleans(),
)
def test_every_bounded_attack_stays_in_its_ball_and_the_pixel_range(
    eps, shape, classes, seed, transfer
):
    model, x, _ = linear_problem(5, classes, shape, seed)
    x[0], x[1] = 0, 1
    y = model(x).argmax(1)
    for attack in bounded_attacks(eps):
        found = run_attack(attack, model, x, y, transfer=transfer, batch_size=3)
        assert not found.fault.any(), attack  # a fault would mean that some point left the ball
        assert (found.image - x).abs().max() <= eps + 1e-7, attack
        assert 0 <= found.image.min() <= found.image.max() <= 1, attack
        if eps == 0:
            assert torch.equal(found.image, x)


@pytest.mark.parametrize(
    "attack", [*bounded_attacks(0.15), CW(steps=20, learning_rate=0.1)], ids=name
)
def test_batch_size_changes_no_outcome(attack):
    x, y = held_out_digits(17)
    one, three, eight = (run_attack(attack, hard_model(), x, y, batch_size=n) for n in (1, 3, 8))
    for other in (three, eight):
        assert torch.equal(one.fooled, other.fooled)
        assert torch.equal(one.step, other.step)
        assert torch.allclose(one.image, other.image, atol=1e-4)


def test_log_odds_has_the_direction_of_cross_entropy():
    logits = torch.randn(20, 7, generator=seeded(0), dtype=torch.float64, requires_grad=True)
    label = torch.arange(20) % 7
    ours, theirs = log_odds(logits, label), F.cross_entropy(logits, label, reduction="none")
    assert torch.allclose(F.softplus(ours), theirs)
    gradients = [torch.autograd.grad(loss.sum(), logits)[0] for loss in (ours, theirs)]
    assert torch.allclose(F.cosine_similarity(*gradients), torch.ones(20, dtype=torch.float64))


@pytest.mark.parametrize(
    "after",
    [lambda z: 1000 * z, lambda z: z.softmax(1), torch.sigmoid],
    ids=["x1000", "softmax", "sigmoid"],
)
def test_saturated_outputs_do_not_hide_errors(after):
    x, y = held_out_digits()
    plain = run_attack(PGD(eps=0.15, steps=20, step_size=0.02), hard_model(), x, y)
    found = run_attack(PGD(eps=0.15, steps=20, step_size=0.02), Then(hard_model(), after), x, y)
    assert not found.fault.any()
    # Huge logits turn the loss into the plain margin, which PGD climbs a little less well.
    assert found.fooled.sum() >= 0.9 * plain.fooled.sum()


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


def test_mi_survives_a_zero_gradient():
    attack, x = MI(eps=0.1), torch.full((1, 1, 2, 2), 0.5)
    state = {"clean": x} | attack.init({"clean": x}, None)
    assert torch.equal(attack.step(state, None, torch.zeros_like(x))["x"], x)


def start(attack, x):
    rows = torch.arange(len(x))
    state = {"clean": x, "key": rows * 104729, "step": 0 * rows}
    return state | attack.init(state, None)


def test_apgd_halves_its_step_at_the_published_checkpoints():
    attack = APGD(eps=0.1)
    state, halved_at = start(attack, torch.full((1, 1, 2, 2), 0.5)), []
    for step in range(100):
        changes = attack.step(state, torch.zeros(1), torch.ones(1, 1, 2, 2))
        halved_at += [step] * bool(changes["step_size"] < state["step_size"])
        state |= changes | {"step": state["step"] + 1}
    assert halved_at == [22, 41, 57, 70, 80, 87, 93, 99]


def test_square_changes_one_square_and_wastes_no_query():
    attack = Square(eps=0.1, queries=100)
    state = start(attack, torch.full((200, 1, 12, 9), 0.5))
    for step in range(99):
        state |= attack.step(state, torch.full((200,), float(step)), None)
        changed = (state["x"] != state["best"])[:, 0]
        side = attack.side(state["step"], 12, 9)
        assert changed.flatten(1).any(1).all()
        assert (changed.any(1).sum(1) <= side).all() and (changed.any(2).sum(1) <= side).all()
        assert torch.allclose((state["x"] - 0.5).abs(), torch.tensor(0.1))
        state["step"] = state["step"] + 1


def test_keyed_draws_are_uniform_and_independent():
    keys = torch.arange(2000)  # neighbouring keys are the hardest case for a hash
    now, later = (uniform(keys, torch.full_like(keys, step), 50) for step in (0, 1))
    assert stats.kstest(now.flatten(), "uniform").pvalue > 0.001
    for a, b in [(now, later), (now[:-1], now[1:]), (now[:, :-1], now[:, 1:])]:
        assert abs(stats.pearsonr(a.flatten(), b.flatten()).statistic) < 0.012
