"""A report claims no more than its outcomes show."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torchattacks
from torch.utils.data import TensorDataset
from toys import (
    Then,
    cell_rows,
    digit_dataset,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    right,
    run_attack,
    table,
)

import robustvit
from robustvit import RobustvitError
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.gate import gate_failure
from robustvit.attacks.bim import BIM
from robustvit.attacks.bsr import BSR
from robustvit.attacks.cw import CW
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.losses import margin


def run(cells, model=None, data=None, **options):
    Path("s.yaml").write_text(f"description:\ncells: [{cells}]")
    return robustvit.evaluate(
        model or hard_model(), data or digit_dataset(100), "s.yaml", **options
    )


def findings(summary):
    return {row["check"]: row for row in table(summary.folder / "audit.csv")}


@pytest.mark.parametrize("attack", ["pgd", "bim", "mi", "torchattacks:PGD", "torchattacks:MIFGSM"])
def test_a_default_step_follows_the_budget(attack):
    summary = run(
        f"{{id: a, attack: '{attack}', eps: 8/255}}, {{attack: fast, eps: 0.1}}", eps=0.15
    )
    _, ours, fast = summary.rows
    assert fast.correct <= 50 and ours.correct <= fast.correct + 10
    assert findings(summary)["steps-reach-budget"]["status"] == "pass"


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
        "attack: 'test_claims:Timid'",
    ],
)
def test_steps_that_end_short_of_the_budget_are_marked_and_fail_the_gate(settings, command):
    summary = run(f"{{id: a, eps: 0.3, {settings}}}")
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


def test_worst_cases_count_every_success_within_the_budget():
    model, x, y = linear_problem(200)
    weak = "{id: weak, attack: bim, eps: 0.02, steps: 1, step_size: 0.002}"
    summary = run(f"{weak}, {{attack: smallest}}", model, TensorDataset(x, y))
    (worst,) = summary.worst_cases
    assert worst.correct == pytest.approx(int(linear_robust(model, x, y, 0.02).sum()), abs=1)
    assert worst.correct < summary.rows[1].correct - 20

    # A larger budget's first steps are within the smaller one too.
    larger = "{id: larger, attack: bim, eps: 0.2, steps: 50, step_size: 0.005}"
    summary = run(f"{weak}, {{attack: fgsm, eps: 0.002}}, {larger}", model, TensorDataset(x, y))
    within = sum((row["distance"] or 1) < 0.02001 for row in cell_rows(summary, "larger"))
    assert (
        within > 20 and summary["Sequential", "worst/white-box-linf-0.02"].correct <= 200 - within
    )


def test_a_worst_case_has_its_members_errors_and_flags_and_a_flag_leaves_no_verdict():
    cells = "{attack: fgsm, eps: 0.1}, {attack: square, eps: 0.1, queries: 20}"
    blind = Then(hard_model(), lambda z: z.where(z.amax(1, keepdim=True) > 7, torch.nan))
    soft = robustvit.load(Then(hard_model(), lambda z: z.softmax(1))).variant(name="soft")
    summary = run(cells, [hard_model(), blind, soft])
    errors = {row["target"]: int(row["errors"]) for row in table(summary.folder / "worst_case.csv")}
    assert errors["Sequential"] == errors["soft"] == 0
    assert errors["Then"] >= summary["Then", "fgsm-0.1"].errors > 10
    verdicts = {
        row["cell"]: row["verdict"]
        for row in table(summary.folder / "comparisons.csv")
        if (row["target"], row["baseline"]) == ("soft", "Sequential")
    }
    assert verdicts["fgsm-0.1"] == verdicts["worst/white-box-linf-0.1"] == "unreliable"
    assert verdicts["square-0.1"] == "not distinguishable"


def test_equal_weights_are_one_seed(digits_checkpoint):
    robustvit.train(steps=30, embed_dim=8, depth=1, num_heads=2, out="weak.pt")
    copies = [f"{g}{n}={p}" for g, p in (("a", digits_checkpoint), ("b", "weak.pt")) for n in "123"]
    options = {"only": "fgsm-4", "limit": 100, "allow_chance": True}
    summary = robustvit.evaluate(copies, suite="whitebox", groups=["a=a*", "b=b*"], **options)
    rows = table(summary.folder / "comparisons.csv")
    assert {row["verdict"] for row in rows} == {"unreliable"} and "one seed" in rows[0]["sentence"]
    assert "the 3 of a count as 1" in (summary.folder / "report.md").read_text()


def test_an_audit_line_gives_the_counts_that_it_compared():
    def overshot(x):  # a change of a quarter is undone
        is_far = ((x - clean[:, None]).abs().flatten(2).amax(2) - 0.25).abs() < 1e-4
        return torch.where(is_far.any(0).view(-1, 1, 1, 1), clean[is_far.int().argmax(0)], x)

    clean = held_out_digits(100)[0]
    sound = run("{attack: fgsm, eps: [0.1, 0.25]}")
    small, large = (row.correct for row in sound.rows[1:])
    finding = findings(sound)["success-rises-with-budget"]
    assert finding["status"] == "pass"
    assert f"fgsm-0.25 leaves {large} images, and fgsm-0.1 leaves {small}" in finding["detail"]
    rising = run("{attack: fgsm, eps: [0.1, 0.25]}", Then(hard_model(), before=overshot))
    assert rising.rows[2].correct > small + 10
    assert findings(rising)["success-rises-with-budget"]["status"] == "flag"


def test_a_gate_that_could_be_a_fraction_is_refused(command):
    folder = run("{attack: fgsm, eps: 0.2}").folder
    status, _, err = command("report --fail-under 0.4", folder)
    assert status == 2 and "could mean 40% or 0.4%" in err
    assert [command("report --fail-under", least, folder)[0] for least in ("0.4%", "40%")] == [0, 3]


@dataclass(frozen=True, kw_only=True)
class InL1(FGSM):
    norm = "l1"


class PGDL1(Timid):
    pass


@pytest.mark.parametrize("attack", ["InL1", "PGDL1"])
def test_an_unknown_norm_is_refused(attack):
    with pytest.raises(RobustvitError, match="works in the norm l1"):
        run(f"{{attack: 'test_claims:{attack}', eps: 0.5}}")


def test_a_subclass_takes_its_first_step_on_its_own_loss_and_shares_no_run():
    class TowardZero(BIM):
        def loss(self, logits, state):
            return logits[:, 0]

    model, x, y = linear_problem()
    found = run_attack(TowardZero(eps=0.1, steps=1), model, x, y, transfer=True)
    expected = (x + 0.1 * model[1].weight[0].sign().view(x.shape[1:])).clamp(0, 1)
    assert torch.allclose(found.image, expected) and not TowardZero.shares_prefix


def test_cw_goes_on_until_it_is_wrong_by_kappa():
    model, x, y = linear_problem()
    margins = [
        margin(model(run_attack(CW(steps=100, kappa=kappa), model, x, y).image), y)
        for kappa in (0, 3)
    ]
    assert margins[0].median() < 1 and margins[1].min() >= 3


def test_the_replica_scores_plain_top1_on_the_returned_image_as_the_authors_script_does():
    x, y = held_out_digits(200)
    y = torch.cat([y[:20].roll(1), y[20:]])
    Path("s.yaml").write_text(
        "whitebox_figure: top1\ncells: [{id: a, attack: bim, eps: 0.2, steps: 3, step_size: 0.2}]"
    )
    wavy = Then(hard_model(), before=lambda x: x + 0.03 * (40 * x).sin())
    row = robustvit.evaluate(wavy, TensorDataset(x, y), "s.yaml").rows[1]
    expected = right(wavy, torchattacks.BIM(wavy, 0.2, 0.2, 3)(x, y), y)
    assert row.top1 == pytest.approx(expected / 2, abs=0.5)
    any_point = run("{attack: bim, eps: 0.2, steps: 3, step_size: 0.2}", wavy, TensorDataset(x, y))
    assert any_point.rows[1].correct < expected - 1
    replica = robustvit.evaluate(
        hard_model(), digit_dataset(), "paper-replica", only="pgd5-4,cw-10"
    )
    assert [cell["figure"] for cell in replica.cells.values()] == ["robust", "top1", "robust"]


def test_bsr_takes_its_references_20_copies():
    assert BSR(eps=0.1).total_steps == 10 * 20


@pytest.mark.parametrize("size", [(24, 32), (32, 24), (14, 14), (4, 9)])
def test_l2_autoattack_runs_on_any_shape(size):
    model, x, y = linear_problem(6, shape=(3, *size))
    cell = "{attack: autoattack-l2, steps: 2, queries: 30, eps: 0.05}"
    row = run(cell, model, TensorDataset(x, y)).rows[1]
    assert row.errors == 0 and row.correct > 0  # the survivors went through Square


def test_latex_says_which_engine_other_scripts_need(command):
    for name, needs in (("модель", True), ("模型", True), ("modèle_ε", False)):
        model = robustvit.load(hard_model()).variant(name=name)
        _, out, err = command(
            "report --format latex", run("{attack: fgsm, eps: 0.1}", model).folder
        )
        assert out.startswith("% Compile with XeLaTeX") == ("XeLaTeX" in err) == needs
