import copy
import csv
import shutil
from pathlib import Path

import pytest
import torchattacks
from toys import (
    DIGIT_SHAPE,
    Then,
    digit_folders,
    hard_model,
    held_out_digits,
)

import robustvit


@pytest.fixture
def flat(tmp_path):
    """100 digits in the order of `held_out_digits`, without labels."""
    (tmp_path / "flat").mkdir()
    for path in digit_folders(tmp_path / "sorted", range(1300, 1400)).glob("*/*.png"):
        shutil.copy(path, tmp_path / "flat")
    return tmp_path / "flat"


def test_without_labels_each_target_is_held_to_its_own_predictions(command, flat):
    x = held_out_digits(100)[0]
    models = [Then(hard_model(), before=lambda x, p=power: x**p) for power in (1, 4)]
    summary = robustvit.evaluate(
        models, flat, "whitebox", only="fgsm*", eps=0.05, out="run", **DIGIT_SHAPE
    )
    assert (models[0](x).argmax(1) != models[1](x).argmax(1)).any()
    for name, model in zip(("Then-1", "Then-2"), models, strict=True):
        own = model(x).argmax(1)
        crafted = torchattacks.FGSM(copy.deepcopy(model).double(), 0.05)(x.double(), own).float()
        assert summary[name, "clean"].accuracy == 100
        assert summary[name, "fgsm-0.05"].correct == (model(crafted).argmax(1) == own).sum()
    for kind in ("md", "html", "latex"):
        assert "own clean predictions" in command(f"report run --format {kind}")[1]
    rows = csv.DictReader(Path("run/results.csv").read_text().splitlines())
    assert {row["labelled"] for row in rows} == {"False"}


def test_what_needs_labels_says_so(command, flat, digits_checkpoint):
    for line in (
        "eval --target CKPT",
        "train",
        "attack --suite clean --target CKPT --restrict-classes",
    ):
        status, _, err = command(line.replace("CKPT", str(digits_checkpoint)), "--data", flat)
        assert status == 1 and "labels" in err.splitlines()[-1]


def test_a_gate_needs_labels_and_a_table_nearby_is_pointed_out(command, flat, digits_checkpoint):
    (flat / "val.txt").write_text("1300.png 7")
    line = f"attack --suite clean --data flat --fail-under 1 --target {digits_checkpoint}"
    status, out, err = command(line)
    assert status == 3 and "no accuracy to gate on" in err and "val.txt names these images" in out


def test_images_saved_without_labels_never_pass_for_labelled_ones(flat):
    options = {"only": "fgsm*", "eps": "26/255", "save_adversarial": "adv"}
    crafted = robustvit.evaluate(hard_model(), flat, "whitebox", **options, **DIGIT_SHAPE).rows[1]
    rescored = robustvit.evaluate(hard_model(), "adv", "clean", **DIGIT_SHAPE)
    assert rescored.rows[0].accuracy == crafted.accuracy < 90
    assert "clean predictions, not true ones" in (rescored.folder / "report.md").read_text()
