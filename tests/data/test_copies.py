"""An image and its copies stay on one side of every split."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from toys import clean, digit_folders, hard_model, outcome_rows

import robustvit
from robustvit import RobustvitError
from robustvit.data.source import DataSource
from robustvit.training import splits
from robustvit.training.splits import split_for_training

BRIEFLY = {"recipe": "digits", "steps": 1, "embed_dim": 8, "depth": 1, "num_heads": 2}


def numbers(names):
    return {int(Path(name).stem.split()[0]) for name in names}


def scored(model, data, **options):
    summary = robustvit.evaluate(model, data, "clean", allow_chance=True, **options)
    return numbers(row["image"] for row in outcome_rows(summary.folder))


def test_copies_of_training_files_are_left_out_of_test_and_counted():
    digit_folders(Path("d/train"), range(100))
    digit_folders(Path("d/test"), range(40, 130))
    assert robustvit.train("d", **BRIEFLY).training["test"]["n"] == 30
    for model in ("ckpt.pt", hard_model()):  # the second says nothing of its training
        summary = robustvit.evaluate(model, "d", "clean", allow_chance=True)
        assert numbers(row["image"] for row in outcome_rows(summary.folder)) == set(range(100, 130))
        assert "Left out: 60 " in (summary.folder / "report.md").read_text()
    assert clean(hard_model(), "d/test").n == 30
    assert clean(hard_model(), "d", split="test", out="named").n == 90
    assert "60 of the test images are copies" in Path("named/report.md").read_text()


def test_our_own_hold_out_keeps_an_image_and_its_copies_together():
    for path in list(digit_folders(Path("d"), range(150)).glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        Image.open(path).convert("RGB").save(path.with_name(f"{path.stem} (2).bmp"))
    data = split_for_training(DataSource("d")).checked()
    train, validation, test = (numbers(p.names) for p in (data.train, data.validation, data.test))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 150
    assert len(test) == len(data.test) > 30
    robustvit.train("d", **BRIEFLY)
    assert scored("ckpt.pt", None) == test


def test_a_checkpoint_of_format_1_is_not_scored_on_copies_of_what_it_trained_on():
    folder = digit_folders(Path("d"), range(150))
    robustvit.train("d", **BRIEFLY)
    content = torch.load("ckpt.pt", weights_only=True) | {"format_version": 1}
    del content["data"]["seen_pixels"], content["data"]["seen_paths"]
    torch.save(content, "old.pt")
    leaked, *others = content["data"]["held_out"]
    shutil.copy(folder / leaked, (folder / leaked).with_stem("999"))
    assert scored("old.pt", None) == numbers(others)


def test_a_val_folder_that_repeats_test_does_not_choose_the_checkpoint():
    digit_folders(Path("d/train"), range(100))
    shutil.copytree(digit_folders(Path("d/test"), range(100, 130)), "d/val")
    data = split_for_training(DataSource("d")).checked()
    assert len(data.test) == 30 and numbers(data.validation.names) < set(range(100))
    assert not numbers(data.validation.names) & numbers(data.train.names)


def test_what_the_ancestors_trained_on_stays_known():
    for name, start in (("a", 0), ("b", 100), ("c", 200)):
        digit_folders(Path(name, "train"), range(start, start + 80))
        digit_folders(
            Path(name, "test"), [*range(start + 80, start + 100), *range(10 * (name == "c"))]
        )
    robustvit.train("a", out="a.pt", **BRIEFLY)
    robustvit.train("b", out="b.pt", init="a.pt", recipe="digits", steps=1)
    last = robustvit.train("c", out="c.pt", init="b.pt", recipe="digits", steps=1)
    assert last.training["test"]["n"] == 20
    assert scored("c.pt", digit_folders(Path("mixed"), range(60, 120))) == set(range(80, 100))
    with pytest.raises(RobustvitError, match="trained on all these images"):
        scored("c.pt", "a/train")


def test_training_images_are_known_in_another_format_and_inside_a_dataset():
    digit_folders(Path("d/train"), range(80))
    digit_folders(Path("d/test"), range(80, 100))
    robustvit.train("d", **BRIEFLY)
    folder = digit_folders(Path("mixed"), range(60, 100))
    larger = [transforms.Grayscale(), transforms.Resize(12), transforms.ToTensor()]
    wrapped = ImageFolder(folder, transforms.Compose(larger))
    assert clean("ckpt.pt", wrapped, allow_chance=True).n == 20
    plain = ImageFolder(folder, transforms.Compose([larger[0], larger[2]]))
    assert clean("ckpt.pt", list(plain), allow_chance=True).n == 20
    for path in list(folder.glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".tiff"))
        path.unlink()
    assert scored("ckpt.pt", folder) == set(range(80, 100))
    assert scored(torch.nn.Sequential(robustvit.load("ckpt.pt")), folder) == set(range(80, 100))
    assert len(few := scored("ckpt.pt", folder, limit=7)) == 7 and min(few) >= 80


def test_a_set_that_is_too_large_to_hash_is_known_by_its_paths(monkeypatch):
    monkeypatch.setattr(splits, "MAX_IMAGES_HASHED", 10)
    digit_folders(Path("d/train"), range(80))
    digit_folders(Path("d/test"), range(80, 100))
    robustvit.train("d", **BRIEFLY)
    assert len(torch.load("ckpt.pt", weights_only=True)["data"]["seen_paths"]) == 72
    with pytest.raises(RobustvitError, match="trained on all these images"):
        scored("ckpt.pt", "d/train")
