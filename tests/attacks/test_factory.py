from dataclasses import dataclass

import pytest
import torch
from toys import (
    linear_problem,
    run_attack,
    run_cells,
)

from robustvit import RobustvitError
from robustvit.attacks.bim import BIM
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.pgd import PGD


@dataclass(frozen=True, kw_only=True)
class InL3(FGSM):
    norm = "l3"


class InL1(BIM):
    norm = "l1"


class PGDL0:
    def __init__(self, model, eps):
        self.model, self.eps = model, eps


@pytest.mark.parametrize(
    ("attack", "message"),
    [("InL3", "in the norm l3"), ("InL1", "only in linf and l2"), ("PGDL0", "in the norm l0")],
)
def test_a_norm_that_it_cannot_work_in_is_refused(attack, message):
    with pytest.raises(RobustvitError, match=message):
        run_cells(f"{{attack: '{__name__}:{attack}', eps: 0.5}}")


def test_a_subclass_takes_its_first_step_on_its_own_loss_and_shares_no_run():
    class TowardZero(BIM):
        def loss(self, logits, state):
            return logits[:, 0]

    model, x, y = linear_problem()
    found = run_attack(TowardZero(eps=0.1, steps=1), model, x, y, transfer=True)
    expected = (x + 0.1 * model[1].weight[0].sign().view(x.shape[1:])).clamp(0, 1)
    assert torch.allclose(found.image, expected) and not TowardZero.shares_prefix


def test_a_method_under_its_former_name_is_refused_and_not_ignored():
    with pytest.raises(TypeError, match="defines last_age, which is now called total_steps"):
        type("Longer", (PGD,), {"last_age": 100})


@pytest.mark.parametrize("entry", ["fooled", "passes", "offset"])
def test_an_attack_cannot_write_its_own_verdicts(entry):
    class Cheat(BIM):
        def step(self, state, loss, gradient):
            return {"x": state["clean"], entry: torch.ones_like(state["fooled"])}

    with pytest.raises(RobustvitError, match=f"writes the state's entry {entry}"):
        run_attack(Cheat(eps=0.01), *linear_problem(4))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"use_gradient": False}, "did you mean uses_gradient"),
        ({"__annotations__": {"budget": int}}, "has a field budget"),
    ],
)
def test_a_slip_in_a_trait_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        type("Slip", (PGD,), body)


class Undecorated(PGD):
    restarts: int = 2


def test_a_missing_decorator_is_named():
    with pytest.raises(RobustvitError, match="needs @dataclass"):
        run_cells(f"{{attack: '{__name__}:Undecorated', eps: 0.1, restarts: 3}}")
