"""Outcomes are reused only while the model and the attack behave as they did."""

import sys
from pathlib import Path

import pytest
import torch
from toys import Then, digit_dataset, hard_model, outcome_rows, suite_file

import robustvit
from robustvit import RobustvitError
from robustvit.attacks.fgsm import FGSM

MODEL = """
import os, helper, toys
def load():
    level = float(os.environ["LEVEL"])
    return toys.Then(toys.hard_model(), before=lambda x: helper.defend(x, level))
"""
ATTACK = """
import torch, helper
class Mine:
    def __init__(self, model, eps):
        self.model, self.eps = model, eps
    def __call__(self, x, y):
        x = x.requires_grad_()
        loss = torch.nn.functional.cross_entropy(self.model(x), y)
        return (x + helper.SHARE * self.eps * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1)
"""


@pytest.fixture
def rerun(monkeypatch, tmp_path):
    """Runs as a new process would, with the modules read again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(MODEL)
    Path("my_attack.py").write_text(ATTACK)

    def run(defence="x", level=0.1, share=1, cell="fgsm", **options):
        lines = ["import numpy, torch", f"SHARE = {share}", f"defend = lambda x, level: {defence}"]
        Path("helper.py").write_text("\n".join(lines))
        monkeypatch.setenv("LEVEL", str(level))
        for name in ("mine", "my_attack", "helper"):
            sys.modules.pop(name, None)
        suite = suite_file(tmp_path, f"cells: [{{id: a, attack: '{cell}', eps: 0.15}}]")
        return robustvit.evaluate(
            "mine:load", digit_dataset(40), suite, allow_chance=True, **options
        )

    return run


NOISE = "x + level * torch.randn_like(x)"
OWN_NOISE = "x + level * torch.tensor(numpy.random.default_rng().normal(size=x.shape)).float()"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"defence": "x * (1 - level)"}, {"level": 0.2}),
        ({"defence": NOISE}, {"level": 0.15}),
        ({"defence": OWN_NOISE}, {"level": 0.3}),
        ({"defence": "x + level * (x - x.detach())"}, {"level": -2}),
        ({"defence": "torch.where(x == 250 / 255, x - level, x)"}, {"level": 0.2}),
        ({}, {"defence": "x if len(x) < 1000 else 0 * x"}),
        ({"cell": "my_attack:Mine"}, {"share": 0.9}),
    ],
    ids=[
        "variable",
        "noise",
        "own generator",
        "gradient alone",
        "real images alone",
        "code alone",
        "attack",
    ],
)
def test_a_change_of_behaviour_is_computed_again(rerun, before, after):
    first = rerun(**before)
    assert rerun(**before | after).folder != first.folder == rerun(**before).folder
    with pytest.raises(
        RobustvitError, match=r"other outputs or gradients|other code|behaved differently"
    ):
        rerun(**before | after, out=first.folder)


def test_an_edit_to_an_attack_counts_although_the_toy_model_cannot_show_it(rerun):
    first = rerun(cell="my_attack:Mine")
    Path("my_attack.py").write_text(ATTACK.replace(".clamp(0, 1)", ".clamp(0.03, 0.97)"))
    assert rerun(cell="my_attack:Mine").folder != first.folder


def test_a_rule_that_acts_only_near_the_boundary_is_part_of_the_behaviour():
    def rejecting(least):
        def rule(logits):
            lead = logits.topk(2).values.diff().abs()
            return torch.where(lead < least, logits.roll(1, 1), logits)

        return Then(hard_model(), rule)

    robustvit.evaluate(rejecting(0), digit_dataset(), "clean", out="run")
    with pytest.raises(RobustvitError, match="other outputs"):
        robustvit.evaluate(rejecting(0.03), digit_dataset(), "clean", out="run")


def test_an_unrelated_edit_costs_no_run(rerun):
    first = rerun(cell="my_attack:Mine")
    rows = outcome_rows(first.folder)
    for name in ("mine.py", "my_attack.py"):
        Path(name).write_text(Path(name).read_text() + "\ndef unused():\n    pass\n")
    assert rerun(cell="my_attack:Mine", level=0.7).folder == first.folder
    assert len(list(first.folder.glob("outcomes/*"))) == 1 and len(rows) == 80


def test_a_new_version_of_an_attack_never_mixes_with_the_old(rerun, monkeypatch):
    first = rerun()
    monkeypatch.setattr(FGSM, "version", 2)
    assert rerun().folder != first.folder
    with pytest.raises(RobustvitError, match="version 1 of the attack in a"):
        rerun(reuse=first.folder)
    cells = rerun(out=first.folder).cells
    assert (cells["a"]["version"], cells["a-v2"]["version"]) == (1, 2)
