"""Which back end training gets, and that every objective runs on it."""

from types import SimpleNamespace

import pytest
from toys import CPU

import robustvit
from robustvit.backends import onednn
from robustvit.config.options import TrainingOptions
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.training.compute import choose_compute


@pytest.mark.parametrize(
    ("has_bf16", "parameters", "mixed", "asked", "expected"),
    [
        (True, 5_000_000, True, "auto", "bf16"),
        (True, 5_000_000, True, "fp32", "fp32"),
        (True, 5_000_000, False, "auto", "fp32"),
        (True, 50_000, True, "auto", "fp32"),
        (False, 5_000_000, True, "auto", "fp32"),
        (False, 50_000, False, "bf16", "bf16"),
    ],
)
def test_a_cpu_trains_in_bf16_where_that_pays(
    monkeypatch, has_bf16, parameters, mixed, asked, expected
):
    monkeypatch.setattr(onednn, "has_fast_bf16", lambda: has_bf16)
    feed = SimpleNamespace(
        shape=Preprocessing(), recipe=read_recipe("digits", {"mixed_precision": mixed})
    )
    assert (
        choose_compute(feed, parameters, CPU, TrainingOptions(precision=asked)).backend.precision
        == expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {"jigsaw": True},
        {"adversarial": 0.1},
        {"objective": "pretext"},
        {"objective": "co-teaching"},
    ],
    ids=str,
)
def test_each_objective_has_fp32s_loss_in_bf16(digits_checkpoint, options):
    init = [digits_checkpoint] * (2 if options.get("objective") == "co-teaching" else 1)
    settings = {"init": init, "steps": 3, "recipe": "digits", "device": "cpu", **options}
    rounded, exact = (
        robustvit.train(precision=name, out=f"{name}.pt", **settings).training["history"][-1]
        for name in ("bf16", "fp32")
    )
    assert rounded["train_loss"] != exact["train_loss"]
    assert rounded["train_loss"] == pytest.approx(exact["train_loss"], rel=0.05)
