import re
from pathlib import Path

import pytest
import torch
from toys import (
    Then,
    audit_rows,
    digit_dataset,
    hard_model,
    held_out_digits,
    run_cells,
    suite_file,
    table,
)

import robustvit
from robustvit.analysis.audit.checks import audit
from robustvit.evaluation.probe import outputs as probe

pytestmark = pytest.mark.usefixtures("few_queries")


def flagged(model, suite="audit", **options):
    summary = robustvit.evaluate(model, digit_dataset(100), suite, **options)
    rows = table(summary.folder / "audit.csv")
    assert list(rows[0]) == ["target", "check", "status", "detail"]
    return {row["check"] for row in rows if row["status"] == "flag"}, summary


def test_a_query_attack_that_beats_the_white_box_ones_is_pointed_out(tmp_path, undiagnosed):
    misleading = Then(hard_model(), before=lambda x: 2 * x.detach() - x)
    suite = suite_file(
        tmp_path, "cells: [{attack: apgd, eps: 0.2}, {attack: square, eps: 0.2, queries: 50}]"
    )
    for model, is_flagged in ((misleading, True), (hard_model(), False)):
        summary = robustvit.evaluate(model, digit_dataset(100), suite)
        assert ("too high" in (summary.folder / "report.md").read_text()) == is_flagged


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


def test_a_curve_that_never_fools_an_image_is_flagged(undiagnosed):
    first_pixel = torch.arange(64).view(1, 8, 8) == 0
    stuck = Then(hard_model(), before=lambda x: torch.where(first_pixel, x, x.detach()))
    assert "unbounded-attack-succeeds" in flagged(stuck, "curve")[0]


def test_an_audit_line_gives_the_counts_that_it_compared():
    def overshot(x):  # a change of a quarter is undone
        is_far = ((x - clean[:, None]).abs().flatten(2).amax(2) - 0.25).abs() < 1e-4
        return torch.where(is_far.any(0).view(-1, 1, 1, 1), clean[is_far.int().argmax(0)], x)

    clean = held_out_digits(100)[0]
    sound = run_cells("{attack: fgsm, eps: [0.1, 0.25]}")
    small, large = (row.correct for row in sound.rows[1:])
    finding = audit_rows(sound)["success-rises-with-budget"]
    assert finding["status"] == "pass"
    assert f"fgsm-0.25 leaves {large} images, and fgsm-0.1 leaves {small}" in finding["detail"]
    rising = run_cells("{attack: fgsm, eps: [0.1, 0.25]}", Then(hard_model(), before=overshot))
    assert rising.rows[2].correct > small + 10
    assert audit_rows(rising)["success-rises-with-budget"]["status"] == "flag"
