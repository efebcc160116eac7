"""FGSM, BIM, PGD and MI, against torchattacks."""

from copy import deepcopy

import pytest
import torch
import torchattacks
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from toys import (
    fooled_by,
    linear_problem,
    linear_robust,
    run_attack,
)

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.bim import BIM
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD

EPS, STEP = 0.15, 0.02


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FGSM(eps=EPS), lambda m: torchattacks.FGSM(m, EPS)),
        (BIM(eps=EPS, step_size=STEP), lambda m: torchattacks.BIM(m, EPS, STEP, 10)),
        (MI(eps=EPS, step_size=STEP), lambda m: torchattacks.MIFGSM(m, EPS, STEP, 10, 1.0)),
        (
            MI(eps=EPS, step_size=STEP, momentum=0.1),
            lambda m: torchattacks.MIFGSM(m, EPS, STEP, 10, 0.1),
        ),
    ],
    ids=["fgsm", "bim", "mi", "mi-0.1"],
)
def test_deterministic_attacks_give_torchattacks_images(problem, ours, theirs):
    model, x, y = problem
    # In float64, because in float32 its cross-entropy saturates on the most confident images.
    expected = theirs(deepcopy(model).double())(x.double(), y).float()
    crafted = run_attack(ours, model, x, y, transfer=True).image
    same = (crafted - expected).flatten(1).abs().amax(1) < 1e-5
    assert same.float().mean() >= 0.98  # a gradient within rounding of zero can take either sign
    direct = run_attack(ours, model, x, y).fooled
    peer = fooled_by(expected, model, x, y)
    assert (direct | ~peer).all()
    assert (direct & ~peer).sum() <= 3  # an earlier iterate counts for us


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [
        (PGD(eps=EPS, step_size=STEP), lambda m: torchattacks.PGD(m, EPS, STEP, 10), 0.02),
        (APGD(eps=EPS), lambda m: APGDAttack(m, eps=EPS).perturb, 0.01),
        (
            TargetedAPGD(eps=EPS, steps=30),
            lambda m: APGDAttack_targeted(m, 30, eps=EPS).perturb,
            0.01,
        ),
    ],
    ids=["pgd", "apgd", "apgd-t"],
)
def test_random_attacks_succeed_at_the_peers_rate(problem, ours, theirs, tolerance):
    model, x, y = problem
    x, y = x.repeat(5, 1, 1, 1), y.repeat(5)  # five random starts an image
    peer_rate = fooled_by(theirs(model)(x, y), model, x, y).float().mean()
    assert abs(run_attack(ours, model, x, y).fooled.float().mean() - peer_rate) <= tolerance


@pytest.mark.parametrize(
    "attack",
    [
        FGSM(eps=0.02),
        BIM(eps=0.02),
        PGD(eps=0.02),
        MI(eps=0.02),
        APGD(eps=0.02),
        TargetedAPGD(eps=0.02),
    ],
    ids=lambda attack: attack.name,
)
def test_two_class_linear_model_reaches_the_closed_form(attack):
    model, x, y = linear_problem(200, classes=2)
    expected = linear_robust(model, x, y, 0.02)
    assert 0.2 < expected.float().mean() < 0.8
    assert torch.equal(~run_attack(attack, model, x, y).fooled, expected)
