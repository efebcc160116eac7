from pathlib import Path

import pytest
import timm
import torch
from toys import (
    hard_model,
    normalised,
    seeded,
    small_network,
)

import robustvit
from robustvit import RobustvitError
from robustvit.models.loading import load_all

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


def test_one_target_can_decline_a_shared_ema():
    plain, average = small_network(), small_network(seed=1)
    torch.save({"model": plain.state_dict(), "model_ema": average.state_dict()}, "w.pth")
    both = load_all(["a=w.pth::ema=false", "b=w.pth"], {"arch": "test_resnet", "ema": True})
    assert [torch.equal(model.network(X), plain(X)) for model in both] == [True, False]


def test_settings_reach_only_the_model_that_they_are_for(deit):
    torch.save(deit.state_dict(), "a.pth")
    grey = timm.create_model("resnet18", in_chans=1, num_classes=3).eval()
    torch.save(grey.state_dict(), "b.pth")
    own = "b.pth::arch=resnet18::channels=1::mean=0::std=1"
    first, second = load_all(["a.pth", own], {"arch": "deit-tiny"})
    assert torch.allclose(first(X), deit(normalised(X)), atol=1e-5)
    assert torch.equal(second(X[:, :1]), grey(X[:, :1]))
    with pytest.raises(RobustvitError, match="unknown key epsilon"):
        robustvit.evaluate("a.pth", suite="whitebox", epsilon=0.1)


def test_a_function_in_the_working_folder_is_a_target(command, tmp_path):
    (tmp_path / "my_models.py").write_text("from toys import normalised, hard_model\n")
    line = "attack --suite clean --target my_models:hard_model --data digits"
    assert command(line)[0] == 0
    status, _, err = command(f"{line} --input-size 224 --channels 3")
    assert status == 1 and "failed on 3×224×224 input" in err


def test_pretrained_deit_tiny_knows_real_photographs_and_pgd_fools_it(shared_data):
    summary = robustvit.evaluate(
        "deit-tiny", shared_data / "nips2017", "whitebox", limit=24, only="pgd7-8"
    )
    clean, attacked = summary.rows
    assert clean.accuracy > 65 and attacked.accuracy < 5


def test_a_classes_file_names_the_outputs_and_an_empty_one_is_refused():
    Path("classes.txt").write_text("\ufeffcat\r\n\r\ndog \r\n")
    assert robustvit.load(hard_model(), classes="classes.txt").classes == ("cat", "dog")
    Path("classes.txt").write_text("\n")
    with pytest.raises(RobustvitError, match="names no class"):
        robustvit.load(hard_model(), classes="classes.txt")
