"""Comparisons, the audit and the gate. The statistics are checked by simulation."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from toys import Then, digit_dataset, hard_model, run_attack, table

import robustvit
from robustvit.analysis import statistics
from robustvit.analysis.audit.checks import audit
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Summary
from robustvit.attacks.pgd import PGD
from robustvit.evaluation.probe import outputs as probe

TRIALS = 2000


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


def test_a_clear_difference_is_called_and_an_unclear_one_is_not():
    targets = [hard_model(), Then(hard_model(), before=lambda x: x**4)]
    robustvit.evaluate(
        targets, digit_dataset(300), "whitebox", only="fgsm*", eps="0.001,0.1", out="run"
    )
    rows = table("run/comparisons.csv")
    assert rows[2]["sentence"] == "Then is worse than Sequential in fgsm-0.1."
    assert float(rows[2]["ci_high"]) < 0 and float(rows[2]["p_holm"]) > float(rows[2]["p"])
    robustvit.evaluate(targets, digit_dataset(5), "whitebox", only="fgsm-8", out="few")
    assert "not distinguishable at n = 5 in 2 of the 2" in Path("few/report.md").read_text()


def test_groups_are_compared_over_their_seeds(command):
    powers = {"a1": 1, "a2": 1.1, "a3": 0.9, "b1": 5, "b2": 5.5, "b3": 6}
    targets = [
        robustvit.load(Then(hard_model(), before=lambda x, p=p: x**p), size=8, channels=1).variant(
            name=name
        )
        for name, p in powers.items()
    ]
    summary = robustvit.evaluate(
        targets,
        digit_dataset(200),
        "whitebox",
        only="fgsm*",
        eps=0.1,
        out="run",
        groups=["a=a*", "b=b*"],
    )
    row = table("run/comparisons.csv")[1]
    a, b = ([summary[t, "fgsm-0.1"].accuracy for t in powers if t[0] == g] for g in "ab")
    assert (row["over"], row["verdict"]) == ("seeds", "worse")
    assert float(row["p"]) == pytest.approx(stats.ttest_ind(b, a, equal_var=False).pvalue, rel=1e-3)
    assert "y − x" in command("report run --group x=?1,a3 --group y=?2,b3")[1]
    assert "two or more" in command("report run --group x=a1 --group y=b*")[2]


def flagged(model, suite="audit", **options):
    summary = robustvit.evaluate(model, digit_dataset(100), suite, **options)
    rows = table(summary.folder / "audit.csv")
    assert list(rows[0]) == ["target", "check", "status", "detail"]
    return {row["check"] for row in rows if row["status"] == "flag"}, summary


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"before": lambda x: (x * 16).round() / 16}, "gradients"),
        ({"before": torch.Tensor.detach}, "gradients"),
        ({"after": lambda z: z.softmax(1)}, "logits"),
        ({"after": lambda z: 1000 * z}, "logit-scale"),
        ({"after": lambda z: z + torch.randn_like(z)}, "deterministic"),
        ({"before": lambda x: 2 * x.detach() - x}, "gradient-predicts-change"),
    ],
    ids=["rounds", "detached", "softmax", "x1000", "random", "misleading"],
)
def test_the_audit_flags_a_broken_model_in_its_table_cell(changes, check, monkeypatch):
    monkeypatch.setattr(probe, "DRAWS_OF_A_RANDOM_MODEL", 3)
    checks, summary = flagged(Then(hard_model(), **changes), eps="8/255,40/255")
    assert check in checks
    assert re.search(
        rf"\| APGD-CE.*FLAG [-\w, ]*{check}[-\w, ]*: \w+",
        (summary.folder / "report.md").read_text(),
    )


def test_the_audit_passes_an_adversarially_trained_model_on_every_check():
    checks, summary = flagged(hard_model())
    assert not checks and {finding.status for finding in audit(summary).values()} == {"pass"}
    assert not flagged(hard_model(), ["whitebox", "blackbox-query"])[0]


@pytest.mark.parametrize(
    ("cells", "model", "check"),
    [
        ("{attack: pgd, eps: 0.3, step_size: 0.008, steps: 20}", None, "converged"),
        ("{attack: apgd, eps: [0.1, 255/255]}", "backwards", "unbounded-attack-succeeds"),
        (
            "{attack: bim, eps: [0.03, 0.13], step_size: 0.02}",
            "backwards",
            "success-rises-with-budget",
        ),
        (
            "{attack: fgsm, eps: 0.15}, {attack: pgd, eps: 0.15, step_size: 0.05}",
            "off-grid",
            "iterative-beats-one-step",
        ),
    ],
)
def test_each_check_on_outcomes_can_fail(cells, model, check):
    def backwards_off_the_grid(x):
        on_grid = ((x * 255).round() / 255 == x).flatten(1).all(1)[:, None, None, None]
        return torch.where(on_grid, x, 2 * x.detach() - x)

    Path("s.yaml").write_text(f"cells: [{cells}]")
    models = {
        "backwards": Then(hard_model(), before=lambda x: 2 * x.detach() - x),
        "off-grid": Then(hard_model(), before=backwards_off_the_grid),
    }
    assert check in flagged(models.get(model, hard_model()), "s.yaml")[0]


def test_expectation_over_transformation_sees_through_a_noisy_gradient(monkeypatch):
    def noisy(x):
        return x + 3 * torch.randn_like(x) * (x - x.detach()) + 0.01 * torch.randn_like(x)

    torch.manual_seed(0)
    problem = (
        PGD(eps=0.2, step_size=0.03),
        Then(hard_model(), before=noisy),
        *digit_dataset(300).tensors,
    )
    averaged = run_attack(*problem).fooled.sum()
    monkeypatch.setattr(probe, "DRAWS_OF_A_RANDOM_MODEL", 1)
    assert averaged > run_attack(*problem).fooled.sum() + 10


def test_fail_under_is_a_gate(command, digits_checkpoint):
    line = f"attack --suite whitebox --only pgd7-16 --target {digits_checkpoint} --fail-under"
    assert command(f"{line} 1")[0] == 0
    status, out, err = command(f"{line} 75")
    assert status == 3 and "pgd7-16" in out and "in pgd7-16, under 75%" in err
    robustvit.evaluate(
        Then(hard_model(), lambda z: 1000 * z),
        digit_dataset(),
        "whitebox",
        only="fgsm-4",
        out="doubted",
    )
    assert "audit flags logit-scale" in command("report doubted --fail-under 1")[2]


def test_the_html_report_stands_alone_and_shows_everything(digits_checkpoint):
    suites = ["curve", "blackbox-query"]
    summary = robustvit.evaluate(digits_checkpoint, suite=suites, only="small*,square-50", limit=60)
    page = (summary.folder / "report.html").read_text()
    assert page.index("clean images right") < page.index("<table")
    assert page.count("data:image/svg+xml") == 3 and page.count("data:image/png") == 3
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert all(title in page for title in ("Weakest classes", "Median queries", "Audit"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_tables_compile(command):
    name = "[a]_b&c%$#{}~^\\<|>"
    targets = [
        robustvit.load(hard_model(), size=8, channels=1).variant(name=n) for n in (name, "*plain")
    ]
    robustvit.evaluate(targets, digit_dataset(), ["whitebox", "curve"], out="run")
    tables = command("report run --format latex")[1]
    Path("t.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}{tables}\end{{document}}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], capture_output=True, text=True, input=""
    )
    assert result.returncode == 0 and "Overfull" not in result.stdout, result.stdout


def test_a_doubted_cell_gets_no_verdict_and_a_cut_gradient_crashes_nothing():
    Path("s.yaml").write_text(
        "cells: [{attack: autoattack, eps: 0.05, steps: 2, queries: 2}, "
        "{attack: patch-fool, steps: 2}]"
    )
    targets = [hard_model(), Then(hard_model(), before=torch.Tensor.detach)]
    robustvit.evaluate(targets, digit_dataset(), "s.yaml", out="run")
    clean, *attacked = (row["verdict"] for row in table("run/comparisons.csv"))
    assert (clean, set(attacked)) == ("not distinguishable", {"unreliable"})


def test_a_curve_that_never_fools_an_image_is_flagged():
    first_pixel = torch.arange(64).view(1, 8, 8) == 0
    stuck = Then(hard_model(), before=lambda x: torch.where(first_pixel, x, x.detach()))
    assert "unbounded-attack-succeeds" in flagged(stuck, "curve")[0]


def test_joining_runs_keeps_each_targets_worst_case_and_tells_namesakes_apart():
    robustvit.evaluate(Then(hard_model()), digit_dataset(), "whitebox", only="*-16", out="a")
    other = Then(torch.nn.Sequential(hard_model()))
    robustvit.evaluate(other, digit_dataset(), "whitebox", only="fgsm-8", out="b")
    alone, both = Summary([Path("a")]), Summary([Path("a"), Path("b")])
    assert list(both.manifest["asked"]) == ["Then", "b/Then"] and both.complete
    assert alone.worst_cases[0] in both.worst_cases
    assert [row.cell for row in Conclusions(both).comparisons] == ["clean"]
