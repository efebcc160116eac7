from itertools import permutations

import numpy as np
import pytest
import torch

from robustvit.inspection.solver import judged, rearranged


def test_the_assignment_is_the_best_of_all_permutations_and_pairs_are_counted_by_hand():
    draws = np.random.default_rng(0)
    scores, order = draws.normal(size=(20, 6, 6)), draws.random((20, 6)).argsort(1)
    solved = judged(scores, order, (2, 3))
    touching = [(0, 1), (1, 2), (3, 4), (4, 5), (0, 3), (1, 4), (2, 5)]
    for at in range(20):
        of_piece = {piece: scores[at, slot] for slot, piece in enumerate(order[at])}
        best = max(permutations(range(6)), key=lambda p: sum(of_piece[i][p[i]] for i in range(6)))
        assert tuple(solved.placed[at]) == best
        wins = {
            (i, j): of_piece[i][i] + of_piece[j][j] > of_piece[i][j] + of_piece[j][i]
            for i, j in permutations(range(6), 2)
        }
        assert solved.pairs[at] == pytest.approx(np.mean(list(wins.values())))
        assert solved.neighbours[at] == pytest.approx(np.mean([wins[pair] for pair in touching]))


def test_pieces_move_whole_and_row_by_row():
    x = torch.arange(24.0).view(1, 1, 4, 6)
    moved = rearranged(x, torch.tensor([[5, 1, 2, 3, 4, 0]]), (2, 3))
    assert torch.equal(moved[..., :2, :2], x[..., 2:, 4:]) and torch.equal(
        moved[..., 2:4], x[..., 2:4]
    )
