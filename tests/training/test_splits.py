import pytest
from toys import digit_folders, picture

import robustvit
from robustvit.data.source import DataSource
from robustvit.training.splits import split_for_training

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}


def test_the_checkpoint_is_chosen_on_validation_images_that_are_not_test_images(tmp_path):
    digit_folders(tmp_path / "d/train", range(300))
    # Wrong on purpose: training makes validation worse, so the best step is not the last.
    digit_folders(tmp_path / "d/val", range(300, 500), names="1234567890")
    digit_folders(tmp_path / "d/test", range(500, 600))
    run = robustvit.train(
        tmp_path / "d", recipe="digits", steps=100, validate_every=10, **TINY
    ).training
    best = max(reversed(run["history"]), key=lambda row: row["val_top1"])
    assert run["best"]["step"] == best["step"] < 100
    rescored = robustvit.evaluate("ckpt.pt", suite="clean", split="val", allow_chance=True).rows[0]
    assert rescored.accuracy == pytest.approx(best["val_top1"])

    (tmp_path / "d/val").rename(tmp_path / "elsewhere")
    parts = split_for_training(DataSource(tmp_path / "d"))
    assert [len(p) for p in (parts.train, parts.validation, parts.test)] == [270, 30, 100]
    assert not set(parts.train.names) & set(parts.validation.names)


def test_the_balanced_subset_cuts_every_class_to_the_smallest(tmp_path):
    for split in ("noisy_train", "clean_val", "clean_test"):
        for name, count in (("a", 7), ("b", 3)):
            for n in range(count):
                picture(tmp_path / "d" / split / name / f"{n}.png")
    assert (
        split_for_training(DataSource(tmp_path / "d")).balanced().train.targets.tolist()
        == [0] * 3 + [1] * 3
    )
