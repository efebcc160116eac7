import pytest
import torch
from toys import (
    linear_problem,
    nearest_boundary,
    run_attack,
)

from robustvit.attacks.apgd import APGD
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.pgd import PGD


@pytest.mark.parametrize(
    ("attack", "classes"),
    [
        (PGD(norm="l2", eps=0.2, step_size=0.1, steps=30), 2),
        (APGD(norm="l2", eps=0.2), 2),
        (AutoAttack(norm="l2", eps=0.2, steps=20, queries=5), 5),
    ],
    ids=["pgd", "apgd", "autoattack"],
)
def test_l2_attacks_reach_the_closed_form_and_keep_their_bound(attack, classes):
    model, x, y = linear_problem(60, classes)
    distance = nearest_boundary(model, x, y, "l2")
    found = run_attack(attack, model, x, y)
    clear = (distance / 0.2 - 1).abs() > 0.02
    assert 0.2 < (distance < 0.2).float().mean() < 0.8 and not found.fault.any()
    assert torch.equal(found.fooled[clear], distance[clear] < 0.2)
    assert (found.image - x).flatten(1).norm(dim=1).max() <= 0.2001
