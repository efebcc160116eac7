import torch

from robustvit.attacks.mi import MI


def test_mi_survives_a_zero_gradient():
    attack, x = MI(eps=0.1), torch.full((1, 1, 2, 2), 0.5)
    state = {"clean": x} | attack.init({"clean": x}, None)
    assert torch.equal(attack.step(state, None, torch.zeros_like(x))["x"], x)
