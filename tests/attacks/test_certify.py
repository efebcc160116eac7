import numpy as np
import pytest
import torch
from scipy.stats import beta, norm
from torch.utils.data import TensorDataset
from toys import digit_dataset, hard_model, linear_problem, read_checkpoint, table

import robustvit
from robustvit import RobustvitError
from robustvit.attacks.certify import RandomizedSmoothing


def distances(model, x):
    """With two classes, smoothing leaves a linear model as it is, so these are the true radii."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    return ((logits[:, 0] - logits[:, 1]).abs() / (weight[0] - weight[1]).norm()).numpy()


def test_false_certificates_are_no_commoner_than_alpha():
    model, x, y = linear_problem(1, 2, (1, 2, 2))
    true = float(distances(model, x)[0])
    smoothing = RandomizedSmoothing(eps=true, sigma=true, alpha=0.1, draws=2000)
    x, y = x.expand(600, -1, -1, -1), y.expand(600)
    with torch.no_grad():
        found = list(smoothing.certify(model, x, y, torch.arange(600), [true, true / 2], 8192))
    beyond, within = torch.cat([each.certified for each in found]).float().mean(0)
    assert 0 < beyond <= 0.1 and within > 0.98


def test_it_is_within_a_point_of_cohens_100_000_draws_at_a_twentieth_of_them():
    model, x, y = linear_problem(300, 2, (1, 2, 2))
    summary = robustvit.evaluate(model, TensorDataset(x, y), "certify", sigma=0.25)
    true = distances(model, x)
    right = np.random.default_rng(0).binomial(100_000, norm.cdf(true / 0.25))
    cohen = 0.25 * norm.ppf(beta.ppf(0.001, right, 100_001 - right))
    rows = [row for row in summary.rows if row.cell.startswith("certified")]
    assert [row.eps for row in rows] == [0, 0.125, 0.25, 0.375, 0.5]
    for row in rows:
        assert abs(row.accuracy - 100 * (cohen > row.eps).mean()) <= 1
        # Each image has a chance of up to 0.001 of a false certificate.
        assert (summary.shown(row.target, row.cell).astype(bool) & (true < row.eps)).sum() <= 1
        assert row.mean_passes <= 5000
    assert "smoothed model" in (summary.folder / "report.md").read_text()


def test_a_checkpoint_is_certified_under_the_noise_that_it_was_trained_with():
    options = {"steps": 150, "learning_rate": 6e-3, "embed_dim": 32, "depth": 1, "device": "cpu"}
    robustvit.train(noise=0.5, out="noisy.pt", **options)
    assert read_checkpoint("noisy.pt")["recipe"]["noise"] == 0.5
    summary = robustvit.evaluate("noisy.pt", suite="certify", limit=10, eps=[0.1])
    assert summary.cells["certified-0.1"]["parameters"]["sigma"] == 0.5
    assert {row["cell"] for row in table(summary.folder / "results.csv")} >= {"certified-0.1"}


@pytest.mark.parametrize(
    ("suite", "options", "message"),
    [
        ("certify", {"eps": [2]}, "certify no radius above"),
        ("whitebox", {"sigma": 1}, "changes nothing"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(suite, options, message):
    with pytest.raises(RobustvitError, match=message):
        robustvit.evaluate(hard_model(), digit_dataset(), suite, **options)
