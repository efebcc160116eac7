import pytest
import torch
from toys import (
    hard_model,
    held_out_digits,
    run_attack,
)

from robustvit.attacks.bsr import BSR
from robustvit.attacks.dim import DIM
from robustvit.attacks.mi import MI


def view(attack, x):
    rows = torch.arange(len(x))
    return attack.view(x, {"key": rows * 7919, "step": 0 * rows})


def test_dim_shrinks_half_of_the_images_by_up_to_a_tenth():
    shown = view(DIM(eps=0.1), torch.ones(400, 1, 64, 64)).mean((1, 2, 3))
    assert 0.42 < (shown > 0.9999).float().mean() < 0.58
    assert shown.min() == pytest.approx(1 / 1.1**2, abs=0.01)


def test_bsr_without_rotation_only_moves_pixels_about():
    ramp = torch.linspace(0, 1, 200)
    x = torch.stack([ramp.expand(200, -1), ramp.expand(200, -1).T]).expand(20, -1, -1, -1)
    shown = view(BSR(eps=0.1, most_degrees=0), x)
    assert (shown.flatten(2).sort().values - x.flatten(2).sort().values).abs().mean() < 0.005
    assert (shown - x).abs().mean() > 0.15
    assert view(BSR(eps=0.1), torch.ones(20, 1, 64, 64)).mean() < 0.95  # turned corners are black


def test_copies_that_are_not_transformed_give_plain_mi():
    x, y = held_out_digits(50)
    plain, copied = (
        run_attack(attack, hard_model(), x, y, transfer=True).image
        for attack in (MI(eps=0.1), BSR(eps=0.1, blocks=1, most_degrees=0, copies=3))
    )
    assert ((plain - copied).abs() > 1e-4).float().mean() < 0.002


def test_bsr_takes_its_references_20_copies():
    assert BSR(eps=0.1).total_steps == 10 * 20
