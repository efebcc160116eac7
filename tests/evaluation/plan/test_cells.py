from pathlib import Path

import pytest
from toys import suite_attacks

from robustvit import RobustvitError
from robustvit.evaluation.plan.cells import read_suites

PAPER = ["whitebox", "blackbox-query", "blackbox-transfer"]


def test_the_paper_suites_have_every_cell_of_tables_4_and_5():
    expected = {f"{a}-{eps}" for a in ("fgsm", "pgd5", "pgd7") for eps in (4, 8, 16)}
    expected |= {"cw-10", "cw-20", *(f"square-{n}" for n in (50, 100, 200, 500))}
    attacks = ("fgsm", "bim", "pgd", "mi", "autoattack")
    expected |= {f"{model}/{a}" for model in ("vit-small", "resnet152") for a in attacks}
    ours, replica = suite_attacks(PAPER), suite_attacks(["paper-replica"])
    assert set(ours) == set(replica) == expected
    changes = {
        (attack.name, key, value)
        for cell, attack in replica.items()
        for key, value in vars(attack).items()
        if value != getattr(ours[cell], key)
    }
    assert changes == {
        ("pgd", "step_size", 2 / 225),
        ("mi", "momentum", 0.1),
        ("square", "score", "cross-entropy"),
    }


def test_budgets_are_labelled_apart_and_a_bare_8_is_refused():
    found = suite_attacks(["autoattack"], eps=["8/255", "0.031", "1e-3"])
    assert {cell: attack.eps for cell, attack in found.items()} == {
        "autoattack-8": 8 / 255,
        "autoattack-0.031": 0.031,
        "autoattack-0.001": 0.001,
    }
    with pytest.raises(RobustvitError, match="write 8 as 8/255"):
        suite_attacks(["autoattack"], eps=["8"])


def test_a_budget_past_the_suites_own_stretches_the_step():
    found = suite_attacks(["whitebox"], eps=["2/255", "64/255"])
    steps = [255 * found[cell].step_size for cell in ("pgd7-2", "pgd7-64")]
    assert steps == pytest.approx([2, 2.5 * 64 / 7])  # in proportion, 7 steps would reach 56
    Path("s.yaml").write_text("cells: [{attack: bim, eps: 8/255, steps: 20, step_size: 1/255}]")
    assert 255 * suite_attacks(["s.yaml"], eps=["32/255"])["bim-32"].step_size == pytest.approx(4)


@pytest.mark.parametrize(
    ("suite", "only", "expected"),
    [
        ("whitebox", "pgd7-4", ["pgd7-2", "pgd7-8"]),
        ("whitebox", "pgd7-8", ["pgd7-8"]),
        ("blackbox-query", "square-50", ["square-50-2", "square-50-8"]),
        ("blackbox-transfer", "*/mi", ["s/mi-2", "s/mi-8"]),
    ],
)
def test_only_keeps_matching_under_other_budgets(suite, only, expected):
    cells = read_suites([suite], ["2/255", "8/255"]).cells(["s"], [only])
    assert [cell.id for cell in cells] == expected
