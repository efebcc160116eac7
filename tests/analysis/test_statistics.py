import numpy as np
import pytest
from scipy import stats

from robustvit.analysis import statistics
from robustvit.analysis.statistics import mean_percent

TRIALS = 2000


def test_the_interval_of_a_mean_is_students():
    shares = np.random.default_rng(0).random(30)
    assert mean_percent(shares)[1:] == pytest.approx(
        stats.ttest_1samp(100 * shares, 0).confidence_interval()
    )


@pytest.mark.parametrize("n", [30, 100, 1000])
def test_intervals_cover_the_truth_about_95_times_in_100(n):
    random, coverage = np.random.default_rng(0), {}
    for share in (0.05, 0.3, 0.5):
        values, counts = np.unique(random.binomial(n, share, TRIALS), return_counts=True)
        ends = np.array([statistics.interval(int(k), n) for k in values])
        coverage["accuracy", share] = (
            counts @ ((ends[:, 0] <= 100 * share) & (100 * share <= ends[:, 1])) / TRIALS
        )
    for won, lost in ((0.1, 0.1), (0.2, 0.05), (0.03, 0.01)):
        draws = random.multinomial(n, [won, lost, 1 - won - lost], TRIALS)
        ends = np.array([statistics.paired_difference(w, lo, n) for w, lo, _ in draws])
        coverage["difference", won] = np.mean(
            (ends[:, 1] <= 100 * (won - lost)) & (100 * (won - lost) <= ends[:, 2])
        )
    ends = np.array([statistics.median(random.lognormal(size=n)) for _ in range(TRIALS)])
    coverage["median"] = np.mean((ends[:, 1] <= 1) & (ends[:, 2] >= 1))
    assert min(coverage.values()) > 0.925 and np.mean(list(coverage.values())) < 0.975


def test_equal_models_raise_a_false_alarm_in_at_most_one_table_of_twenty():
    random, alarms, uncorrected = np.random.default_rng(0), 0, 0
    for _ in range(4000):
        p = [
            statistics.sign_test(w, lo) for w, lo, _ in random.multinomial(500, [0.1, 0.1, 0.8], 12)
        ]
        alarms += min(statistics.holm(p)) < 0.05
        uncorrected += min(p) < 0.05
    assert 40 < alarms <= 0.05 * 4000 < uncorrected / 4


def test_seed_groups_keep_their_false_alarm_rate_and_match_welch():
    random = np.random.default_rng(0)
    runs = [
        (random.normal(50, 1, 3).tolist(), random.normal(50, 2, 4).tolist()) for _ in range(TRIALS)
    ]
    p = np.array([statistics.seed_difference(*pair, 1e-6)[1] for pair in runs])
    assert 0.02 < (p < 0.05).mean() < 0.06
    expected = stats.ttest_ind(*runs[0], equal_var=False)
    (_, *ends), first = statistics.seed_difference(*runs[0], 1e-6)
    assert [first, *ends] == pytest.approx([expected.pvalue, *expected.confidence_interval()])


def test_the_exact_test_and_holm_give_known_values():
    assert statistics.sign_test(3, 14) == pytest.approx(stats.binomtest(3, 17).pvalue)
    assert statistics.sign_test(0, 0) == 1
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
