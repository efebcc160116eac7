from pathlib import Path

import pytest
import torch
from toys import digit_folders, digits, hard_model

import robustvit


def test_the_tensors_are_the_files_with_labels_in_the_models_order():
    names = list("jihgfedcba")
    folder = digit_folders(Path("d"), range(1500, 1530), names)
    x, y = robustvit.load_images(folder, hard_model(), classes=names)
    pairs = {(image.numpy().tobytes(), int(label)) for image, label in zip(x, y, strict=True)}
    expected = zip(*(part[1500:1530] for part in digits()), strict=True)
    assert pairs == {(image.numpy().tobytes(), int(label)) for image, label in expected}
    assert (
        x.dtype == torch.float32
        and len(robustvit.load_images(folder, hard_model(), classes=names, limit=7)[0]) == 7
    )


def test_too_many_images_are_refused(monkeypatch):
    monkeypatch.setattr("robustvit.evaluation.load_images.MAX_BYTES", 1000)
    with pytest.raises(robustvit.RobustvitError, match="give limit="):
        robustvit.load_images("digits", hard_model())
