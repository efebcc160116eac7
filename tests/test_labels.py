"""Runs without labels, on a subset of the classes, and on classes in another order."""

import copy
import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torchattacks
from torch.utils.data import TensorDataset
from toys import (
    DIGIT_SHAPE,
    Then,
    digit_folders,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    outcome_rows,
)

import robustvit
from robustvit import RobustvitError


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


def test_eval_stops_when_a_model_is_at_chance_in_an_assumed_order(command, tmp_path):
    digit_folders(tmp_path / "d", range(1300, 1500), "jabcdefghi")
    status, out, err = command("eval --target toys:hard_model --data d")
    assert (
        (status, out) == (1, "") and "in sorted order (assumed)" in err and "output 0 is j" in err
    )
    assert "about chance" in command("eval --target toys:mlp --data d")[1]


def test_images_saved_without_labels_never_pass_for_labelled_ones(flat):
    options = {"only": "fgsm*", "eps": "26/255", "save_adversarial": "adv"}
    crafted = robustvit.evaluate(hard_model(), flat, "whitebox", **options, **DIGIT_SHAPE).rows[1]
    rescored = robustvit.evaluate(hard_model(), "adv", "clean", **DIGIT_SHAPE)
    assert rescored.rows[0].accuracy == crafted.accuracy < 90
    assert "clean predictions, not true ones" in (rescored.folder / "report.md").read_text()


def test_restricted_logits_give_the_closed_form_of_the_smaller_model():
    model, x, _ = linear_problem(60)
    kept, smaller = torch.tensor([2, 5, 9]), copy.deepcopy(model)
    for weight in smaller.parameters():
        weight.data = weight.data[kept]
    y = smaller(x).argmax(1)
    data, options = TensorDataset(x, kept[y]), {"suite": "fast", "eps": 0.02}
    for target in (model, Then(model, lambda logits: (logits / 4).softmax(1))):
        summary = robustvit.evaluate(target, data, restrict_classes=True, **options)
        clean, attacked = summary.rows
        assert clean.correct == 60 > attacked.correct == linear_robust(smaller, x, y, 0.02).sum()
    assert "3 of Then's 10 classes compete" in (summary.folder / "report.md").read_text()
    assert (
        robustvit.evaluate(model, data, allow_chance=True, out="all", **options).rows[0].correct
        < 60
    )
    with pytest.raises(RobustvitError, match="other labels"):
        robustvit.evaluate(model, data, restrict_classes=True, out="all", **options)


def test_the_classes_are_those_of_the_data_not_of_the_sample(command, tmp_path, digits_checkpoint):
    data = digit_folders(tmp_path / "d", range(1300, 1400))
    for name in "0123":
        shutil.rmtree(data / name)
    line = f"--target {digits_checkpoint} --data d --split all --restrict-classes --limit 3"
    assert "6 of ckpt.pt's 10 classes" in command(f"eval {line}")[1]
    transfer = f"--suite blackbox-transfer --only */fgsm --surrogate {digits_checkpoint}"
    assert (
        command(
            f"attack {line} {transfer} --suite patch --only patch* --out run --save-adversarial adv"
        )[0]
        == 0
    )
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert manifest["surrogates"]["ckpt.pt"]["kept"] == [4, 5, 6, 7, 8, 9]
    table = Path("adv/ckpt.pt_fgsm/labels.csv").read_text().splitlines()
    folders = [row["image"][0] for row in outcome_rows(Path("run")) if row["cell"] == "clean"]
    assert [row["label"] for row in csv.DictReader(table)] == folders


def test_a_head_whose_classes_were_sorted_as_text_is_noticed():
    model, x, y = linear_problem(100, classes=14)
    as_text = sorted(range(14), key=str)
    reordered = Then(model, lambda logits: logits[:, as_text])
    with pytest.raises(RobustvitError, match=r"0, 1, 10, 11 .* sorted as text.*classes="):
        robustvit.evaluate(reordered, TensorDataset(x, y), "clean")
    named = robustvit.evaluate(reordered, TensorDataset(x, y), "clean", classes=as_text)
    assert named.rows[0].accuracy == 100
