"""Square, against its peers."""

import pytest
import torch
from pyautoattack.square import SquareAttack
from toys import first_state, fooled_by, linear_problem, run_attack

from robustvit.attacks.square import Square

EPS, STEP = 0.15, 0.02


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


def test_square_follows_the_peers_schedule():
    for queries, rescale in [(50, True), (500, True), (5000, False)]:
        peer = SquareAttack(None, n_queries=queries, eps=EPS, resc_schedule=rescale)
        expected = [max(round((peer.p_selection(i) * 224 * 224) ** 0.5), 1) for i in range(queries)]
        ours = Square(eps=EPS, queries=queries, rescale_schedule=rescale)
        assert ours.side(torch.arange(queries), 224, 224).tolist() == expected


def test_square_changes_one_square_and_wastes_no_query():
    attack = Square(eps=0.1, queries=100)
    state = first_state(attack, torch.full((200, 1, 12, 9), 0.5))
    for step in range(99):
        state |= attack.step(state, torch.full((200,), float(step)), None)
        changed = (state["x"] != state["best"])[:, 0]
        side = attack.side(state["step"], 12, 9)
        assert changed.flatten(1).any(1).all()
        assert (changed.any(1).sum(1) <= side).all() and (changed.any(2).sum(1) <= side).all()
        assert torch.allclose((state["x"] - 0.5).abs(), torch.tensor(0.1))
        state["step"] = state["step"] + 1
