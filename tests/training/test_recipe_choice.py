from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import digit_folders, read_checkpoint

import robustvit
from robustvit import RobustvitError
from robustvit.training.recipe_choice import fitting_recipe


def test_a_fitting_recipe_is_chosen_and_named(command, tmp_path):
    digit_folders(tmp_path / "d", range(60))
    assert "Recipe small-images" in command("train --data d --epochs 1 --arch small-vit")[2]
    assert "trains on scikit-learn's" in command("train --set steps=1 --out b.pt")[2]
    assert command("train --set steps=1 --out c.pt --tensorboard board")[0] == 0
    assert list(Path("board").glob("events*"))


def chosen(images, side, overrides, init=()):
    train = type("Images", (), {"classes": ("a", "b"), "__len__": lambda self: images})()
    source = SimpleNamespace(reader=SimpleNamespace(recipe=None))
    data = SimpleNamespace(train=train, typical_shape=(3, side, side))
    return fitting_recipe(source, data, overrides, init, {})


@pytest.mark.parametrize(
    ("images", "side", "overrides", "expected"),
    [
        (400, 32, {}, "finetune-small"),
        (400, 32, {"arch": "deit-tiny", "jigsaw": True}, "finetune-small"),
        (45_000, 32, {"pretrained": True}, "finetune-small"),
        (400, 500, {}, "finetune"),
        (45_000, 32, {}, "small-images"),
        (400, 32, {"pretrained": False}, "small-images"),
        (400, 32, {"depth": 2}, "small-images"),
        (400, 32, {"objective": "pretext"}, "small-images"),
    ],
)
def test_few_images_start_from_pretrained_weights_unless_new_ones_are_asked_for(
    images, side, overrides, expected
):
    assert chosen(images, side, overrides) == expected


def test_only_a_small_network_goes_on_at_the_rate_for_new_weights(digits_checkpoint, no_downloads):
    data = digit_folders(Path("d"), range(60))
    tuned = robustvit.train(data, arch="deit-tiny", steps=1, batch_size=2)
    assert no_downloads == ["deit_tiny_patch16_224.fb_in1k"]
    assert (tuned.preprocessing.size, tuned.preprocessing.channels) == ((8, 8), 1)
    assert chosen(45_000, 32, {}, ["ckpt.pt"]) == "finetune-small"
    assert chosen(400, 32, {}, [digits_checkpoint]) == "small-images"


def test_a_checkpoint_stands_for_its_recipe():
    first = robustvit.train(steps=2, depth=1, jigsaw=True, eta=2, out="a.pt")
    again = robustvit.train(recipe="a.pt", out="b.pt")
    torch.testing.assert_close(again.model, first.model, rtol=0, atol=0)
    assert robustvit.train(recipe="a.pt", eta=1, out="c.pt").recipe == first.recipe | {"eta": 1}
    torch.save(read_checkpoint("a.pt")["model"], "bare.pt")
    with pytest.raises(RobustvitError, match="has no recipe"):
        robustvit.train(recipe="bare.pt")
