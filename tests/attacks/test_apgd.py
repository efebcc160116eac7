"""APGD, against pyautoattack and its published schedule."""

from copy import deepcopy

import pyautoattack
import torch
from pyautoattack.autopgd_base import APGDAttack
from toys import (
    first_state,
    fooled_by,
    hard_model,
    held_out_digits,
    run_attack,
)

from robustvit.attacks.apgd import APGD

EPS, STEP = 0.15, 0.02


def test_apgd_from_the_same_start_takes_pyautoattacks_path(problem):
    # In float64: over 100 steps, float32 rounding parts the peer even from itself.
    model, x, y = deepcopy(problem[0]).double(), problem[1].double(), problem[2]
    peer = APGDAttack(model, eps=EPS, device="cpu")
    peer.init_hyperparam(x)
    expected, robust, _, _ = peer.attack_single_run(x, y, x_init=x)

    attack, fooled = APGD(eps=EPS), torch.zeros(len(x), dtype=torch.bool)
    state = {"clean": x, "label": y, "key": y, "step": 0 * y}
    state |= attack.init(state, None) | dict.fromkeys(("x", "previous", "best"), x)
    for _ in range(attack.total_steps + 1):
        point = state["x"].detach().requires_grad_()
        logits = model(point)
        loss = attack.loss(logits, state)
        fooled |= logits.argmax(1) != y
        gradient = torch.autograd.grad(loss.sum(), point)[0]
        state |= attack.step(state, loss.detach(), gradient) | {"step": state["step"] + 1}
    assert 0.2 < robust.float().mean() < 0.8
    assert torch.equal(fooled, ~robust)
    same = (state["best"] - expected).flatten(1).abs().amax(1) < 1e-3
    assert same.float().mean() > 0.99


def test_apgd_for_transfer_returns_a_mistake_or_the_clean_image(problem):
    model, x, y = problem
    found = run_attack(APGD(eps=EPS), model, x, y, transfer=True)
    assert torch.equal(fooled_by(found.image, model, x, y), found.fooled)
    assert torch.equal(found.image[~found.fooled], x[~found.fooled])
    assert (found.passes[model(x).argmax(1) == y] == 101).all()


def test_apgd_halves_its_step_at_the_published_checkpoints():
    attack = APGD(eps=0.1)
    state, halved_at = first_state(attack, torch.full((1, 1, 2, 2), 0.5)), []
    for step in range(100):
        changes = attack.step(state, torch.zeros(1), torch.ones(1, 1, 2, 2))
        halved_at += [step] * bool(changes["step_size"] < state["step_size"])
        state |= changes | {"step": state["step"] + 1}
    assert halved_at == [22, 41, 57, 70, 80, 87, 93, 99]


def test_l2_apgd_succeeds_at_pyautoattacks_rate():
    model, (x, y) = hard_model(), held_out_digits()
    peer = pyautoattack.autopgd_base.APGDAttack(model, norm="L2", eps=0.6).perturb(x, y)
    rate = (model(peer).argmax(1) != y).float().mean()
    assert 0.2 < rate < 0.8
    assert (
        abs(run_attack(APGD(norm="l2", eps=0.6), model, x, y).fooled.float().mean() - rate) < 0.02
    )
