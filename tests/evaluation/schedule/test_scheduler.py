from dataclasses import dataclass

import pytest
import torch
from toys import (
    Then,
    hard_model,
    held_out_digits,
    linear_problem,
    run_attack,
)

from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.pgd import PGD
from robustvit.evaluation.verify.faults import FAULTS


@dataclass(frozen=True, kw_only=True)
class Cheat(FGSM):
    def step(self, state, loss, gradient):
        return {"x": (state["clean"] + 0.5 * gradient.sign()).clamp(0, 1)}


def test_finished_rows_are_refilled_so_that_batches_stay_full():
    x, y = held_out_digits(200)
    sizes = []
    counted = Then(hard_model(), before=lambda x: (sizes.append(len(x) * x.requires_grad), x)[1])
    run_attack(PGD(eps=0.15, step_size=0.03), counted, x, y, batch_size=8)
    attack_sizes = [size for size in sizes if size]
    assert set(attack_sizes[:-10]) == {8}  # only the last images' ten steps run part empty


def test_nan_outputs_are_never_right():
    x, y = held_out_digits(30)
    x, y = x[y == 0], y[y == 0]  # argmax of NaN is 0
    model = Then(
        hard_model(), before=lambda z: torch.where((z * 255).round() / 255 == z, z, torch.nan)
    )
    found = run_attack(PGD(eps=0.01), model, x, y)
    assert {FAULTS[fault] for fault in found.fault} == {"output not finite"}


@pytest.mark.parametrize("transfer", [False, True])
def test_a_point_outside_the_bound_is_an_error_not_a_success(transfer):
    model, x, y = linear_problem(8)
    found = run_attack(Cheat(eps=0.01), model, x, y, transfer=transfer)
    assert not found.fooled.any()
    assert {FAULTS[fault] for fault in found.fault} == {"point out of bounds"}
