"""Sharing, verification, and what the engine owes to the caller's model."""

import copy
from dataclasses import dataclass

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
    run_attack,
    suite_file,
    verdicts,
)

import robustvit
from robustvit.attacks.cw import CW
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.pgd import PGD
from robustvit.evaluation.probe.gradient_check import FIRST_IMAGES
from robustvit.evaluation.verify.faults import FAULTS

# The images on which a model with its own code shows its gradient, so that it is known again.
PROBES = 6


@pytest.mark.parametrize(
    "cell",
    [
        "{attack: pgd, eps: 0.15, step_size: 0.03, steps: [3, 7]}",
        "{attack: mi, eps: 0.15, step_size: 0.03, steps: [3, 7]}",
        "{attack: cw, learning_rate: 0.1, steps: [3, 7]}",
        "{attack: square, eps: 0.25, queries: [3, 7]}",
    ],
)
def test_a_cell_is_the_same_alone_as_beside_a_longer_one(tmp_path, cell):
    suite = suite_file(tmp_path, f"cells: [{cell}]")
    together = robustvit.evaluate(hard_model(), digit_dataset(200), suite)
    alone = robustvit.evaluate(hard_model(), digit_dataset(200), suite, only="*-3")
    _, short, long = together.rows
    assert short.correct > long.correct > 0
    for key in ("robust", "passes"):
        assert [r[key] for r in cell_rows(together, short.cell)] == [
            r[key] for r in cell_rows(alone, short.cell)
        ]


def test_fgsm_budgets_share_one_gradient_and_fooled_images_stop():
    model, x, y = linear_problem(32)
    gradient_rows = []
    counted = Then(model, before=lambda x: (gradient_rows.append(len(x) * x.requires_grad), x)[1])
    robustvit.evaluate(counted, TensorDataset(x, y), "whitebox", only="fgsm*")
    assert sum(gradient_rows) == 32 + PROBES + FIRST_IMAGES
    found = run_attack(PGD(eps=0.3, steps=50, step_size=0.1), model, x, y)
    assert found.fooled.all() and found.passes.max() < 5


def test_finished_rows_are_refilled_so_that_batches_stay_full():
    x, y = held_out_digits(200)
    sizes = []
    counted = Then(hard_model(), before=lambda x: (sizes.append(len(x) * x.requires_grad), x)[1])
    run_attack(PGD(eps=0.15, step_size=0.03), counted, x, y, batch_size=8)
    attack_sizes = [size for size in sizes if size]
    assert set(attack_sizes[:-10]) == {8}  # only the last images' ten steps run part empty


def test_transfer_crafts_once_for_all_targets_and_never_stops_early(tmp_path):
    suite = suite_file(tmp_path, "transfer: [{id: bim, attack: bim, eps: 0.3, step_size: 0.03}]")
    x, y = held_out_digits(100)
    steps = []
    surrogate = Then(hard_model(), before=lambda x: (steps.append(len(x) * x.requires_grad), x)[1])
    targets = [Then(hard_model(), before=lambda x, p=power: x**p) for power in (0.8, 1.5)]
    summary = robustvit.evaluate(targets, TensorDataset(x, y), suite, surrogates=surrogate)
    assert sum(steps) == 100 * 10 + PROBES

    crafted = torchattacks.BIM(copy.deepcopy(hard_model()).double(), 0.3, 0.03, 10)(x.double(), y)
    for name, target in zip(("Then-1", "Then-2"), targets, strict=True):
        still_right = target(crafted.float()).argmax(1) == y
        result = summary[name, "Then/bim"]
        assert result.top1 == still_right.sum()
        assert result.correct == (still_right & (target(x).argmax(1) == y)).sum()


def test_tf32_is_off_during_a_run_and_back_afterwards():
    seen = set()
    spy = Then(
        hard_model(), before=lambda x: (seen.add(torch.backends.cuda.matmul.allow_tf32), x)[1]
    )
    torch.set_float32_matmul_precision("high")
    try:
        robustvit.evaluate(spy, digit_dataset(), "clean")
        assert (seen, torch.get_float32_matmul_precision()) == ({False}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_nan_outputs_are_never_right():
    x, y = held_out_digits(30)
    x, y = x[y == 0], y[y == 0]  # argmax of NaN is 0
    model = Then(
        hard_model(), before=lambda z: torch.where((z * 255).round() / 255 == z, z, torch.nan)
    )
    found = run_attack(PGD(eps=0.01), model, x, y)
    assert {FAULTS[fault] for fault in found.fault} == {"output not finite"}


@dataclass(frozen=True, kw_only=True)
class Cheat(FGSM):
    def step(self, state, loss, gradient):
        return {"x": (state["clean"] + 0.5 * gradient.sign()).clamp(0, 1)}


@pytest.mark.parametrize("transfer", [False, True])
def test_a_point_outside_the_bound_is_an_error_not_a_success(transfer):
    model, x, y = linear_problem(8)
    found = run_attack(Cheat(eps=0.01), model, x, y, transfer=transfer)
    assert not found.fooled.any()
    assert {FAULTS[fault] for fault in found.fault} == {"point out of bounds"}


def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing():
    calls = []

    def scarce(x):
        calls.append(len(x))
        if len(calls) > 12 and len(x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    options = {"eps": 0.15, "batch_size": 16}
    squeezed = robustvit.evaluate(
        Then(hard_model(), before=scarce), digit_dataset(150), "whitebox", **options
    )
    roomy = robustvit.evaluate(Then(hard_model()), digit_dataset(150), "whitebox", **options)
    assert calls[-1] <= 4
    assert verdicts(squeezed.folder) == verdicts(roomy.folder)


def test_cw_reports_the_distance_of_its_successes(tmp_path):
    suite = suite_file(tmp_path, "cells: [{id: cw, attack: cw, steps: 9, learning_rate: 0.08}]")
    x, y = held_out_digits(60)
    found = run_attack(CW(steps=9, learning_rate=0.08), hard_model(), x, y)
    flipped = found.fooled & (hard_model()(x).argmax(1) == y)
    expected = (found.image - x)[flipped].flatten(1).norm(dim=1).quantile(0.5)
    result = robustvit.evaluate(hard_model(), TensorDataset(x, y), suite).rows[1]
    assert result.median_distance == pytest.approx(float(expected), rel=1e-4)


def test_a_query_attack_that_beats_the_white_box_ones_is_pointed_out(tmp_path, undiagnosed):
    misleading = Then(hard_model(), before=lambda x: 2 * x.detach() - x)
    suite = suite_file(
        tmp_path, "cells: [{attack: apgd, eps: 0.2}, {attack: square, eps: 0.2, queries: 50}]"
    )
    for model, is_flagged in ((misleading, True), (hard_model(), False)):
        summary = robustvit.evaluate(model, digit_dataset(100), suite)
        assert ("too high" in (summary.folder / "report.md").read_text()) == is_flagged
