import torch
from scipy import stats

from robustvit.attacks.randomness import uniform


def test_keyed_draws_are_uniform_and_independent():
    keys = torch.arange(2000)  # neighbouring keys are the hardest case for a hash
    now, later = (uniform(keys, torch.full_like(keys, step), 50) for step in (0, 1))
    assert stats.kstest(now.flatten(), "uniform").pvalue > 0.001
    for a, b in [(now, later), (now[:-1], now[1:]), (now[:, :-1], now[:, 1:])]:
        assert abs(stats.pearsonr(a.flatten(), b.flatten()).statistic) < 0.012
