"""Inputs on which similar tools gave wrong results, each through the public interface."""

import copy
import csv
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from processes import ended
from torch import nn
from torch.utils.data import TensorDataset
from toys import (
    DIGIT_SHAPE,
    Then,
    cell_rows,
    digit_dataset,
    digit_folders,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    outcome_rows,
    picture,
    suite_file,
    verdicts,
)

import robustvit
from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.trainer import Trainer

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}


def test_budget_zero_changes_no_pixel_and_equals_clean_accuracy(tmp_path):
    data = digit_folders(tmp_path / "d", range(1300, 1330))
    options = {"eps": 0, "only": "fgsm*,pgd7*,auto*,square-50-*", "save_adversarial": "adv"}
    suites = ["whitebox", "autoattack", "blackbox-query"]
    summary = robustvit.evaluate(hard_model(), data, suites, **options, **DIGIT_SHAPE)
    assert len(summary.rows) == 5 and len({row.correct for row in summary.rows}) == 1
    saved = list(Path("adv").glob("*/*.png"))
    assert len(saved) == 4 * 30
    for path in saved:
        (source,) = data.glob(f"*/{path.name.split('-')[1]}")
        assert np.array_equal(Image.open(path), Image.open(source))


def test_a_bare_8_is_refused_and_two_near_budgets_are_labelled_apart():
    with pytest.raises(RobustvitError, match="write 8 as 8/255"):
        robustvit.evaluate(hard_model(), digit_dataset(), "whitebox", eps=8)
    summary = robustvit.evaluate(
        hard_model(), digit_dataset(), "whitebox", eps="8/255,0.031", only="fgsm*"
    )
    assert {r.cell: r.eps for r in summary.rows[1:]} == {"fgsm-8": 8 / 255, "fgsm-0.031": 0.031}


def test_normalised_tensors_are_refused():
    x, y = held_out_digits(20)
    with pytest.raises(RobustvitError, match=r"outside the range \[0,1\]"):
        robustvit.evaluate(
            hard_model(), TensorDataset((x - 0.5) / 0.25, y), "whitebox", skip_unreadable=True
        )


def test_a_checkpoint_with_mean_0_and_std_1_reloads_with_identical_logits():
    architecture, x = Architecture("resnet18", {"num_classes": 2}), torch.rand(2, 3, 224, 224)
    network = architecture.build().eval()
    Checkpoint(network.state_dict(), architecture, ("a", "b"), Preprocessing()).save(Path("c.pt"))
    assert torch.equal(robustvit.load("c.pt")(x), network(x))


@pytest.mark.parametrize(
    ("names", "indices"),
    [
        (["n01440764", "n02123045", "n15075141"], [0, 281, 999]),
        (["0", "1", "10", "2"], [0, 1, 10, 2]),
    ],
)
def test_a_few_folders_get_their_imagenet_indices(tmp_path, names, indices):
    for name in names:
        picture(tmp_path / "d" / name / "a.png", size=(6, 6))
    summary = robustvit.evaluate(linear_problem(classes=1000)[0], "d", "clean", size=6)
    assert [row["label"] for row in outcome_rows(summary.folder)] == indices


def test_class_folders_that_the_checkpoint_does_not_know_are_named(tmp_path, digits_checkpoint):
    for name in ("3", "wombat", "emu"):
        picture(tmp_path / "d" / name / "a.png")
    with pytest.raises(RobustvitError, match=r"does not know these classes of d: emu, wombat"):
        robustvit.evaluate(digits_checkpoint, "d", "whitebox")


def test_an_image_of_the_models_size_is_neither_resized_nor_cropped(tmp_path):
    path, seen = picture(tmp_path / "d/0/a.png", size=(6, 6)), []
    spy = Then(linear_problem()[0], before=lambda x: (seen.append(x), x)[1])
    robustvit.evaluate(spy, "d", "clean", size=6, crop_pct=0.5)
    pixels = torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 255
    assert any(torch.equal(x[0], pixels) for x in seen)


def test_seven_images_give_the_same_outcomes_on_one_two_and_three_ranks(fork, digits_checkpoint):
    line = f"attack --suite whitebox --target {digits_checkpoint} --limit 7 --only pgd7*,cw-10"
    for world in (1, 2, 3):
        places = [
            {"RANK": str(r), "LOCAL_RANK": str(r), "WORLD_SIZE": str(world)} for r in range(world)
        ]
        ranks = [fork(f"{line} --out {world}", log=f"log{p['RANK']}", **p) for p in places]
        statuses, outputs = zip(*(ended(p, f"log{r}") for r, p in enumerate(ranks)), strict=True)
        assert set(statuses) == {0} and "n = 7 images" in "".join(outputs)
        assert verdicts(Path(str(world))) == verdicts(Path("1"))
    assert len(verdicts(Path("1"))) == 7 * 5


def test_batch_sizes_1_3_and_8_give_each_image_the_same_outcome():
    suites, only = ["whitebox", "blackbox-query"], "fgsm*,pgd7*,cw-10,square-50-*"
    for size in (1, 3, 8):
        options = {"eps": 0.16, "only": only, "batch_size": size, "out": str(size)}
        summary = robustvit.evaluate(hard_model(), digit_dataset(17), suites, **options)
        assert verdicts(summary.folder) == verdicts(Path("1"))
    assert {robust for *_, robust, _ in verdicts(Path("1"))} == {True, False}


def test_cw_is_as_strong_on_logits_shifted_by_minus_100():
    model, x, y = linear_problem(32)
    plain, shifted = (
        robustvit.evaluate(Then(model, after), TensorDataset(x, y), "whitebox", only="cw-10")
        .rows[1]
        .correct
        for after in (None, lambda logits: logits - 100)
    )
    assert plain == shifted < 32


@pytest.mark.parametrize(
    "after", [lambda z: 1000 * z, lambda z: z.softmax(1)], ids=["×1000", "softmax"]
)
def test_saturated_outputs_hide_no_error_and_are_flagged_in_the_table(after):
    model, x, y = linear_problem(32, classes=2)
    summary = robustvit.evaluate(Then(model, after), TensorDataset(x, y), "whitebox", only="pgd7-8")
    assert 0 < summary.rows[1].correct == linear_robust(model, x, y, 8 / 255).sum() < 32
    report = (summary.folder / "report.md").read_text()
    assert any(line.startswith("| PGD") and "FLAG" in line for line in report.splitlines())


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_few_classes_run_under_autoattack_and_the_report_says_what_changed(tmp_path, classes):
    model, x, y = linear_problem(10, classes=classes)
    suite = suite_file(tmp_path, "cells: [{attack: autoattack, eps: 0.01, steps: 5, queries: 5}]")
    report = (
        robustvit.evaluate(model, TensorDataset(x, y), suite).folder / "report.md"
    ).read_text()
    assert f"{classes - 1} of the 9 targets" in report
    assert ("margin replaces DLR" in report) == (classes < 4)


def test_two_tags_of_one_surrogate_are_told_apart(tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **options: (torch.manual_seed(len(name)), create(name, **options))[
            1
        ],
    )
    picture(tmp_path / "d/n01440764/a.png")
    tags = ["timm:resnet18.a1_in1k", "timm:resnet18.gluon_in1k"]
    summary = robustvit.evaluate(
        "resnet18", "d", "blackbox-transfer", surrogates=tags, only="*/fgsm"
    )
    assert [row.surrogate for row in summary.rows[1:]] == tags
    hashes = {summary.manifest["surrogates"][tag]["weights"][:12] for tag in tags}
    report = (summary.folder / "report.md").read_text()
    assert len(hashes) == 2 and all(text in report for text in (*hashes, *tags))


def test_one_epoch_and_a_resume_equal_two_epochs_in_weights_and_ema(monkeypatch):
    options = TINY | {"epochs": 2, "validate_every": None, "ema_decay": 0.9, "jigsaw": True}
    unbroken, step = robustvit.train(out="unbroken.pt", **options), Trainer.step

    def only_one_epoch(self, number, stream):
        if number == self.batches.steps_per_epoch:
            raise KeyboardInterrupt
        return step(self, number, stream)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", only_one_epoch)
        robustvit.train(**options)
    assert torch.load("ckpt.pt")["training"]["step"] == unbroken.training["steps"] // 2
    resumed = robustvit.train(**options)
    for part in ("model", "ema", "jigsaw"):
        torch.testing.assert_close(getattr(resumed, part), getattr(unbroken, part), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 5, 9), (3, 9, 4)])
def test_non_square_and_one_channel_input_runs(shape):
    model, x, y = linear_problem(12, classes=2, shape=shape)
    suites = ["whitebox", "blackbox-query", "patch"]
    summary = robustvit.evaluate(model, TensorDataset(x, y), suites)
    assert summary.complete and not any(row.errors for row in summary.rows)
    assert summary["Sequential", "fgsm-8"].correct == linear_robust(model, x, y, 8 / 255).sum()


def test_an_image_with_a_nan_gradient_goes_on_to_other_means_and_spares_the_others():
    x, y = held_out_digits(40)
    x = x.clamp(min=0.01)
    x[3, 0, 0, 0] = 0  # the only zero, where the square root has no gradient
    models = (Then(hard_model(), before=lambda x: x.sqrt() ** 2), hard_model())
    for eps, stands in ((0.01, True), (0.4, False)):
        rows, expected = (
            cell_rows(
                robustvit.evaluate(model, TensorDataset(x, y), "whitebox", only="fgsm*", eps=eps),
                f"fgsm-{eps}" if stands else "fgsm-102",
            )
            for model in models
        )
        assert [r["robust"] for r in rows] == [r["robust"] for r in expected]
        assert (rows[3]["robust"], rows[3]["error"]) == (stands, None)
        assert [r["index"] for r in rows if r["means"]] == ([] if stands else [3])


def test_the_callers_module_and_generator_come_back_as_they_were(tmp_path):
    model = nn.Sequential(
        nn.BatchNorm2d(1), nn.Dropout(0.5), nn.BatchNorm2d(1), copy.deepcopy(hard_model())
    ).train()
    model[2].eval().requires_grad_(False)
    model[0].weight.grad = torch.ones(1)
    before = copy.deepcopy(model)
    suite = suite_file(tmp_path, "cells: [{attack: autoattack, eps: 0.1, steps: 3, queries: 3}]")
    generator = torch.get_rng_state()
    with torch.no_grad():
        summary = robustvit.evaluate(model, digit_dataset(), suite)
    assert torch.equal(generator, torch.get_rng_state())
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in before.parameters()
    ]
    assert [p.grad is not None for p in model.parameters()] == [True] + [False] * 9
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert summary.rows == robustvit.evaluate(before.eval(), digit_dataset(), suite).rows


def test_images_that_are_all_wrong_finish_and_none_is_robust():
    model, x, y = linear_problem(5)
    suites = ["whitebox", "blackbox-query", "autoattack"]
    summary = robustvit.evaluate(model, TensorDataset(x, (y + 1) % 10), suites)
    assert summary.complete and {row.correct for row in summary.rows} == {0}


def test_ten_images_eight_right_four_flipped_is_forty_percent(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    model[1].load_state_dict(
        {"weight": torch.tensor([[-1.0], [1]]), "bias": torch.tensor([0.5, -0.5])}
    )
    x = torch.tensor([0.1, 0.2] + [0.55] * 4 + [0.9] * 4).view(10, 1, 1, 1)
    suite = suite_file(tmp_path, "cells: [{id: a, attack: fgsm, eps: 0.1}]")
    summary = robustvit.evaluate(model, TensorDataset(x, torch.ones(10).long()), suite)
    assert [row.accuracy for row in summary.rows] == [80, 40]
    assert summary.rows[1].success_rate == 50
    # Wilson's interval for 4 of 10, from its formula by hand.
    assert (summary.rows[1].ci_low, summary.rows[1].ci_high) == pytest.approx(
        (16.818, 68.733), abs=1e-3
    )


def test_chance_accuracy_stops_before_any_attack(tmp_path):
    x, y = held_out_digits(200)
    shifted = TensorDataset(x, (y + 1) % 10)
    with pytest.raises(RobustvitError, match=r"about chance.*count from 1.*allow_chance=True"):
        robustvit.evaluate(hard_model(), shifted, "whitebox")
    assert not (tmp_path / "reports").exists()
    assert robustvit.evaluate(hard_model(), shifted, "whitebox", allow_chance=True).complete


def test_attacks_that_break_images_01_and_12_of_four_leave_a_quarter(tmp_path):
    (tmp_path / "breakers.py").write_text(
        "class Break:\n"
        "    def __init__(self, model, first): self.rows = slice(first, first + 2)\n"
        "    def __call__(self, x, y): x[self.rows] -= 0.2; return x\n"
    )
    Path("s.yaml").write_text("cells: [{attack: 'breakers:Break', eps: 0.2, first: [0, 1]}]")
    model = Then(nn.Flatten(), lambda x: torch.cat([0.5 - x, x - 0.5], 1))
    summary = robustvit.evaluate(
        model, TensorDataset(torch.full((4, 1, 1, 1), 0.6), torch.ones(4).long()), "s.yaml"
    )
    assert [(row.accuracy, row.success_rate) for row in summary.rows[1:]] == [(50, 50)] * 2
    assert [(row.cell, row.accuracy) for row in summary.worst_cases] == [
        ("worst/white-box-linf-51", 25)
    ]


@pytest.mark.parametrize(
    "cell",
    ["{attack: pgd, eps: 0.131, step_size: 0.03}", "{attack: cw, steps: 60, learning_rate: 0.01}"],
)
def test_saved_images_stay_in_the_bound_and_score_what_the_export_says(tmp_path, caplog, cell):
    caplog.set_level("INFO", "robustvit")
    (tmp_path / "s.yaml").write_text(f"cells: [{cell}]")
    model = robustvit.load(hard_model(), size=8, channels=1)
    data = digit_folders(tmp_path / "data", range(1300, 1400))
    robustvit.evaluate(model, data, "s.yaml", out="run")  # saving must work on a finished run too
    crafted = robustvit.evaluate(model, data, "s.yaml", out="run", save_adversarial="adv").rows[1]
    assert "up to about" in caplog.text
    (folder,) = (path for path in Path("adv").iterdir() if path.is_dir())
    rescored = robustvit.evaluate(model, "adv", "clean").rows[0]
    assert rescored.n == 100 and 10 < rescored.accuracy < 90
    assert rescored.accuracy == json.loads((folder / "top1.json").read_text())["Sequential"]
    # Whole pixel values cut a budget of 0.131 to 33/255, which spares a few images.
    assert abs(rescored.accuracy - crafted.accuracy) <= (4 if crafted.eps else 1)
    for row in csv.DictReader((folder / "labels.csv").open()):
        source = data / row["label_from_0"] / row["image"].split("-")[1]
        change = np.asarray(Image.open(folder / row["image"]), int) - np.asarray(
            Image.open(source), int
        )
        assert np.abs(change).max() / 255 <= (crafted.eps or 1)


def test_other_weights_data_or_settings_are_never_mixed_in(tmp_path):
    (tmp_path / "a.yaml").write_text("cells: [{id: x, attack: fgsm, eps: 0.1}]")
    (tmp_path / "b.yaml").write_text("cells: [{id: x, attack: fgsm, eps: 0.2}]")
    usual = {"model": Then(hard_model()), "data": digit_dataset(), "suite": "a.yaml", "out": "run"}
    robustvit.evaluate(**usual)
    before = verdicts(Path("run"))
    x, y = held_out_digits(40)
    retrained = Then(copy.deepcopy(hard_model()))
    retrained.model[1].bias.data[0] += 1e-6
    for change, reason in [
        ({"model": retrained}, "other weights"),
        ({"model": Then(hard_model(), before=torch.sqrt)}, "other outputs"),
        ({"data": TensorDataset(x * 0.99, y)}, "other images"),
        ({"data": TensorDataset(x, torch.cat([y[:-1], y[:1]]))}, "other images or labels"),
        ({"suite": "b.yaml"}, "other parameters for x"),
        ({"seed": 1}, "another seed"),
        ({"crop_pct": 0.5}, "other preprocessing"),
        ({"precision": "bf16"}, "another precision"),
    ]:
        with pytest.raises(RobustvitError, match=reason):
            robustvit.evaluate(**usual | change)
    assert verdicts(Path("run")) == before


def test_weights_that_do_not_fit_are_named(deit):
    weights = deit.state_dict()
    for broken, cause in [
        ({k: v for k, v in weights.items() if k != "norm.bias"}, "missing: norm.bias"),
        (weights | {"cls_token": torch.ones(2)}, r"wrong shape: cls_token \(2,\)"),
        (weights | {"extra": torch.ones(2)}, "unexpected: extra"),
    ]:
        torch.save(broken, "w.pth")
        with pytest.raises(RobustvitError, match=cause):
            robustvit.load("w.pth", arch="deit-tiny")


def test_numbered_folders_keep_their_meaning_through_training_and_evaluating(tmp_path):
    names = ("0", "1", "2", "10") + ("x",) * 6
    for split, rows in (("train", range(600)), ("val", range(600, 800))):
        shutil.rmtree(digit_folders(tmp_path / "d" / split, rows, names) / "x")
    assert robustvit.train(tmp_path / "d", recipe="digits", steps=120, **TINY).classes == names[:4]
    for name in "012":
        shutil.rmtree(tmp_path / "d/val" / name)
    assert robustvit.evaluate("ckpt.pt", suite="clean").rows[0].accuracy > 70


@pytest.mark.parametrize("fault", ["NaN", "No space left"])
def test_a_nan_loss_or_a_full_disk_keeps_the_last_good_checkpoint(monkeypatch, fault):
    real_step = Trainer.step

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def step(self, number, *rest):
        if number == 7 and fault == "NaN":
            self.objective.nets[0].head.weight.data.fill_(torch.nan)
        elif number == 7:
            monkeypatch.setattr(os, "fsync", full)
        return real_step(self, number, *rest)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(RobustvitError, match=fault):
        robustvit.train(steps=20, validate_every=5, **TINY)
    assert torch.load("ckpt.pt")["training"]["step"] == 5
    assert robustvit.load("ckpt.pt").unfinished
    assert not list(Path().glob(".*.tmp"))
