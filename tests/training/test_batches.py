import numpy as np
import torch
from torch.utils.data import TensorDataset
from toys import digit_folders

from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.data.source import DataSource
from robustvit.training.batches import Batches
from robustvit.training.loader import join


def test_mixed_pixels_and_mixed_targets_agree():
    shades = TensorDataset(
        torch.arange(40).remainder(2).view(40, 1, 1, 1).expand(40, 1, 8, 8).float(),
        torch.arange(40) % 2,
    )
    images = DataSource(shades).open()
    recipe = read_recipe("digits", {"batch_size": 8, "mixup": 0.8, "cutmix": 1, "smoothing": 0})
    source = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, seed=0)
    mixed = join([source[step, np.array([1, 3])] for step in range(20)])
    assert torch.allclose(mixed.x.mean((1, 2, 3)), mixed.target[:, 1], atol=1e-6)
    assert ((mixed.target[:, 1] > 0.05) & (mixed.target[:, 1] < 0.95)).any()


def test_an_epoch_shows_each_image_once_or_a_third_of_them_three_times():
    images = DataSource(TensorDataset(torch.zeros(24, 1, 8, 8), torch.arange(24))).open()
    for repeats in (1, 3):
        recipe = read_recipe("digits", {"batch_size": 6, "repeats": repeats})
        source = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, seed=0)
        shown = join([source[step, np.arange(3)] for step in range(4)]).label.bincount()
        assert shown[shown > 0].tolist() == [repeats] * (24 // repeats)


def test_an_unreadable_image_met_during_training_is_named_and_passed_over(tmp_path, caplog):
    images = DataSource(digit_folders(tmp_path / "d", range(20))).open()
    (tmp_path / "d" / images.names[1]).write_bytes(b"broken")
    recipe = read_recipe("digits", {"augment": "crop", "mixup": 0})
    batch = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, 0)[0, np.arange(20)]
    assert batch.label.bincount().tolist() == [1, 3] + [2] * 8
    assert images.names[1] in caplog.text
