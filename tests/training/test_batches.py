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


def shifted_batches(x, **changes):
    images = DataSource(TensorDataset(x, torch.arange(len(x)))).open()
    recipe = read_recipe("small-images", {"batch_size": len(x)} | changes)
    return Batches(images, images.classes, Preprocessing(x.shape[2:], 1), recipe, seed=0)


def test_alternate_flips_show_each_image_both_ways_in_two_epochs():
    x = torch.rand(20, 1, 8, 8)
    source = shifted_batches(x, max_shift=0)
    epochs = [source[step, np.arange(20)] for step in (0, 1)]
    first, second = (batch.x[batch.label.argsort()] for batch in epochs)
    assert torch.equal(first, second.flip(3))
    assert 3 < (first == x).flatten(1).all(1).sum() < 17


def test_shifts_reach_max_shift_and_no_further():
    x = torch.zeros(200, 1, 32, 32)
    x[:, :, 16, 16] = 1
    places = shifted_batches(x, flip=False)[0, np.arange(200)].x.nonzero()[:, 2:]
    assert places.unique().tolist() == [14, 15, 16, 17, 18]


def test_images_in_memory_are_augmented_on_their_device():
    """The meta device, like a GPU, refuses to mix its tensors with the host's."""
    source = shifted_batches(torch.rand(8, 1, 8, 8), max_shift=0.25, mixup=0.8, cutmix=1)
    source.load_into_memory(torch.device("meta"))
    batch = source[0, np.arange(4)]
    assert batch.x.is_meta and batch.target.is_meta and batch.x.shape == (8, 1, 8, 8)


def test_min_steps_lengthens_a_short_run_unless_a_length_is_asked_for():
    x = torch.rand(4, 1, 8, 8)
    usual = shifted_batches(x)
    assert usual.steps == 500 and usual.steps // usual.validate_every == 12
    assert shifted_batches(x, epochs=3).steps == 3
