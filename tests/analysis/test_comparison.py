from pathlib import Path

import pytest
import torch
from scipy import stats
from toys import Then, digit_dataset, hard_model, table

import robustvit


def test_a_clear_difference_is_called_and_an_unclear_one_is_not():
    targets = [hard_model(), Then(hard_model(), before=lambda x: x**4)]
    robustvit.evaluate(
        targets, digit_dataset(300), "whitebox", only="fgsm*", eps="0.001,0.1", out="run"
    )
    rows = table("run/comparisons.csv")
    assert rows[2]["sentence"] == "Then is worse than Sequential in fgsm-0.1."
    assert float(rows[2]["ci_high"]) < 0 and float(rows[2]["p_holm"]) > float(rows[2]["p"])
    robustvit.evaluate(targets, digit_dataset(5), "whitebox", only="fgsm-8", out="few")
    assert "not distinguishable with 5 images" in Path("few/report.md").read_text()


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


def test_a_doubted_cell_gets_no_verdict_and_a_cut_gradient_crashes_nothing():
    Path("s.yaml").write_text(
        "cells: [{attack: autoattack, eps: 0.05, steps: 2, queries: 2}, "
        "{attack: patch-fool, steps: 2}]"
    )
    targets = [hard_model(), Then(hard_model(), before=torch.Tensor.detach)]
    robustvit.evaluate(targets, digit_dataset(), "s.yaml", out="run")
    clean, *attacked = (row["verdict"] for row in table("run/comparisons.csv"))
    assert (clean, set(attacked)) == ("not distinguishable", {"unreliable"})


def test_equal_weights_are_one_seed(digits_checkpoint):
    robustvit.train(steps=30, embed_dim=8, depth=1, num_heads=2, out="weak.pt")
    copies = [f"{g}{n}={p}" for g, p in (("a", digits_checkpoint), ("b", "weak.pt")) for n in "123"]
    options = {"only": "fgsm-4", "limit": 100, "allow_chance": True}
    summary = robustvit.evaluate(copies, suite="whitebox", groups=["a=a*", "b=b*"], **options)
    rows = table(summary.folder / "comparisons.csv")
    assert {row["verdict"] for row in rows} == {"unreliable"} and "one seed" in rows[0]["sentence"]
    assert "the 3 of a count as 1" in (summary.folder / "report.md").read_text()
