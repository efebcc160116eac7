import pytest
from toys import (
    audit_rows,
    run_cells,
)


@pytest.mark.parametrize("attack", ["pgd", "bim", "mi", "torchattacks:PGD", "torchattacks:MIFGSM"])
def test_a_default_step_follows_the_budget(attack):
    summary = run_cells(
        f"{{id: a, attack: '{attack}', eps: 8/255}}, {{attack: fast, eps: 0.1}}", eps=0.15
    )
    _, ours, fast = summary.rows
    assert fast.correct <= 50 and ours.correct <= fast.correct + 10
    assert audit_rows(summary)["steps-reach-budget"]["status"] == "pass"
