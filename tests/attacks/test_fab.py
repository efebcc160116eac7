"""FAB, against pyautoattack."""

import torch
from pyautoattack.fab_pt import FABAttack_PT
from toys import fooled_by, run_attack

from robustvit.attacks.fab import TargetedFAB

EPS, STEP = 0.15, 0.02


def test_fab_is_pyautoattacks(problem):
    model, x, y = (problem[0], problem[1][:60], problem[2][:60])
    expected = FABAttack_PT(model, eps=EPS, n_iter=20, targeted=True).perturb(x, y)
    found = run_attack(TargetedFAB(eps=EPS, steps=20), model, x, y)
    assert torch.equal(found.fooled, fooled_by(expected, model, x, y))
