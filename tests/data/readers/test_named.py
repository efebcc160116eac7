from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision import datasets
from toys import class_folders, labels_of, picture

from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.data.source import DataSource
from robustvit.data.stream import load_pixels


def test_named_sets_come_through_torchvision(tmp_path, monkeypatch):
    pixels = np.arange(2 * 32 * 32 * 3, dtype=np.uint8).reshape(2, 32, 32, 3)

    def cifar(root, train, download):
        return SimpleNamespace(data=pixels, targets=[1, train], classes=["a", "b"])

    monkeypatch.setattr(datasets, "CIFAR10", cifar)
    images = DataSource("cifar10").open()
    assert images.targets.tolist() == [1, 0]
    loaded = load_pixels(images, np.arange(2), Preprocessing((32, 32)))
    assert torch.equal(loaded, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)

    for split in ("train", "val"):
        for synset in ("n01440764", "n02102040"):
            picture(tmp_path / f".cache/data/imagenette2/{split}/{synset}/a.JPEG", format="JPEG")
    assert list(labels_of(DataSource("imagenette")).values()) == [0, 217]

    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(datasets, "CIFAR100", offline)
    with pytest.raises(RobustvitError, match=r"cannot download cifar100.*--data"):
        DataSource("cifar100").open()


def test_a_folder_comes_before_a_named_set_unless_a_checkpoint_meant_the_name(tmp_path):
    record = DataSource("digits").record()
    class_folders(tmp_path / "digits", "a", "b")
    assert (len(DataSource("digits").open()), len(DataSource(**record).open())) == (2, 359)
