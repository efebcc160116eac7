"""Each attack against torchattacks or pyautoattack, on a model that is hard to fool."""

from copy import deepcopy

import pyautoattack
import pytest
import torch
import torchattacks
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from toys import Then, hard_model, held_out_digits, linear_problem, run_attack

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.bim import BIM
from robustvit.attacks.cw import CW
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.square import Square

EPS, STEP = 0.15, 0.02


@pytest.fixture
def problem():
    torch.manual_seed(0)
    return hard_model(), *held_out_digits()


def fooled_by(images, model, x, y):
    """A peer's verdicts. It must leave some and fool some, or agreeing would prove nothing."""
    fooled = (model(images).argmax(1) != y) | (model(x).argmax(1) != y)
    assert 0.2 < fooled.float().mean() < 0.85
    return fooled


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


def test_fab_is_pyautoattacks(problem):
    model, x, y = (problem[0], problem[1][:60], problem[2][:60])
    expected = FABAttack_PT(model, eps=EPS, n_iter=20, targeted=True).perturb(x, y)
    found = run_attack(TargetedFAB(eps=EPS, steps=20), model, x, y)
    assert torch.equal(found.fooled, fooled_by(expected, model, x, y))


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


@pytest.mark.parametrize(("score", "loss"), [("margin", "margin"), ("cross-entropy", "ce")])
def test_square_succeeds_at_the_peers_rate(score, loss):
    model, x, y = linear_problem(300, shape=(3, 32, 32))
    peers = (SquareAttack(model, n_queries=100, eps=0.02, loss=loss, seed=s) for s in range(3))
    peer_rate = torch.stack([fooled_by(p.perturb(x, y), model, x, y) for p in peers]).float().mean()
    found = run_attack(Square(eps=0.02, queries=100, score=score), model, x, y)
    assert abs(found.fooled.float().mean() - peer_rate) <= 0.05


def test_square_is_no_weaker_on_one_channel_where_the_peer_wastes_half_its_queries(problem):
    model, x, y = problem
    peer = fooled_by(SquareAttack(model, n_queries=100, eps=0.2).perturb(x, y), model, x, y)
    assert run_attack(Square(eps=0.2, queries=100), model, x, y).fooled.sum() >= peer.sum()


def test_autoattack_leaves_the_images_that_the_official_one_leaves(problem):
    model, x, y = (problem[0], problem[1][:150], problem[2][:150])
    official = pyautoattack.AutoAttack(model, eps=EPS, seed=0)
    peer = fooled_by(official.run_standard_evaluation(x, y)[0], model, x, y)
    assert (run_attack(AutoAttack(eps=EPS), model, x, y).fooled != peer).sum() <= 1


def test_square_follows_the_peers_schedule():
    for queries, rescale in [(50, True), (500, True), (5000, False)]:
        peer = SquareAttack(None, n_queries=queries, eps=EPS, resc_schedule=rescale)
        expected = [max(round((peer.p_selection(i) * 224 * 224) ** 0.5), 1) for i in range(queries)]
        ours = Square(eps=EPS, queries=queries, rescale_schedule=rescale)
        assert ours.side(torch.arange(queries), 224, 224).tolist() == expected
