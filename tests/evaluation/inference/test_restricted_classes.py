import copy
import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset
from toys import (
    Then,
    digit_folders,
    linear_problem,
    linear_robust,
    outcome_rows,
)

import robustvit
from robustvit import RobustvitError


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
