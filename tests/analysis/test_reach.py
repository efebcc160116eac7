import pytest
import torchattacks
from toys import (
    digit_dataset,
    hard_model,
    run_cells,
)

import robustvit
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.gate import gate_failure


class Timid:
    def __init__(self, model, eps):
        self.attack = torchattacks.FGSM(model, eps / 4)

    def __call__(self, x, y):
        return self.attack(x, y)


@pytest.mark.parametrize(
    "settings",
    [
        "attack: pgd, step_size: 2/255",
        "attack: 'torchattacks:PGD', alpha: 2/255",
        "attack: 'test_reach:Timid'",
    ],
)
def test_steps_that_end_short_of_the_budget_are_marked_and_fail_the_gate(settings, command):
    summary = run_cells(f"{{id: a, eps: 0.3, {settings}}}")
    assert "SHORT: steps reach 0.07" in (summary.folder / "report.md").read_text()
    status, _, err = command("report --fail-under 1", summary.folder)
    assert status == 3 and "steps-reach-budget" in err


def test_the_papers_cells_keep_their_steps_and_say_so():
    summary = robustvit.evaluate(hard_model(), digit_dataset(), "whitebox", only="*-16,pgd5-8")
    conclusions = Conclusions(summary)
    marks = {cell: conclusions.shortfall("Sequential", cell) for cell in summary.cells}
    assert {cell: mark for cell, mark in marks.items() if mark} == {
        "pgd5-16": "10/255",
        "pgd7-16": "14/255",
        "worst/white-box-linf-16": "14/255",
    }
    assert gate_failure(conclusions, 1) is None
    assert "are the paper's, and end short" in (summary.folder / "report.md").read_text()
