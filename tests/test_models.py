"""Every kind of target, and surrogates."""

from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from toys import (
    Then,
    digit_dataset,
    digit_folders,
    hard_model,
    normalised,
    outcome_rows,
    picture,
    seeded,
)

import robustvit
from robustvit import RobustvitError
from robustvit.analysis.summary import Summary
from robustvit.config.named_models import named_models
from robustvit.models.loading import load_all

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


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


def test_a_surrogate_keeps_its_own_normalisation_and_must_beat_chance():
    target = Then(hard_model(), before=lambda x: x / 4 + 0.5)
    options = {"suite": "blackbox-transfer", "only": "*/mi", "mean": 0.5, "std": 0.25}
    summary = robustvit.evaluate(target, digit_dataset(200), surrogates=hard_model(), **options)
    assert summary.manifest["surrogates"]["Sequential"]["preprocessing"]["std"] == [1]
    guessing = Then(hard_model(), lambda logits: logits.roll(1, 1))
    with pytest.raises(RobustvitError, match="about chance"):
        robustvit.evaluate(target, digit_dataset(200), surrogates=guessing, **options)


def test_every_named_model_is_one_that_timm_knows():
    for entry in named_models().values():
        assert timm.get_pretrained_cfg(entry.timm or entry.arch).num_classes == 1000


def test_a_function_in_the_working_folder_is_a_target(command, tmp_path):
    (tmp_path / "my_models.py").write_text("from toys import normalised, hard_model\n")
    line = "attack --suite clean --target my_models:hard_model --data digits"
    assert command(line)[0] == 0
    status, _, err = command(f"{line} --input-size 224 --channels 3")
    assert status == 1 and "failed on 3×224×224 input" in err


def test_imagenet_targets_get_vit_small_and_resnet152(tmp_path, no_downloads):
    picture(tmp_path / "d/n01440764/a.png", size=(300, 260))
    summary = robustvit.evaluate("deit-tiny", tmp_path / "d", "paper-replica", only="*/fgsm")
    assert no_downloads[1:] == ["vit_small_patch16_224.augreg_in21k_ft_in1k", "resnet152.tv_in1k"]
    assert [row.cell for row in summary.rows] == ["clean", "vit-small/fgsm", "resnet152/fgsm"]
    assert summary.manifest["surrogates"]["vit-small"]["preprocessing"]["mean"] == [
        0.485,
        0.456,
        0.406,
    ]
    assert summary.manifest["targets"]["deit-tiny"]["preprocessing"]["crop_pct"] == 0.875
    assert "resnet152.tv_in1k" in (summary.folder / "report.md").read_text()


def test_a_surrogate_that_cannot_be_downloaded_is_an_error(tmp_path, deit, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    picture(tmp_path / "d/n01440764/a.png")
    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(RobustvitError, match=r"surrogate vit-small: cannot download.*surrogates="):
        robustvit.evaluate(deit, tmp_path / "d", "blackbox-transfer")


def test_small_surrogates_are_fitted_once_and_named(command, digits_checkpoint):
    line = (
        f"attack --suite blackbox-transfer --target {digits_checkpoint} --only small-vit/mi --out"
    )
    first, again = command(f"{line} a"), command(f"{line} b")
    assert "Fitting surrogate small-vit" in first[2] and "Fitting" not in again[2]
    assert "small-vit from scratch, fitted on digits" in Path("a/report.md").read_text()
    clean, attacked = Summary([Path("b")]).rows
    assert attacked.accuracy < clean.accuracy - 5


def test_large_images_of_other_classes_get_a_new_head_on_the_backbone(tmp_path, no_downloads):
    for split, count in (("train", 6), ("val", 2)):
        for name in ("red", "blue"):
            for n in range(count):
                (tmp_path / "d" / split / name).mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (90 + n, 84 + count), name).save(
                    tmp_path / "d" / split / name / f"{n}.png"
                )
    robustvit.train(tmp_path / "d", arch="deit-tiny", input_size=80, steps=1)
    summary = robustvit.evaluate("ckpt.pt", suite="blackbox-transfer", only="vit-small/fgsm")
    assert "with a new head" in summary.manifest["surrogates"]["vit-small"]["description"]
    (cached,) = (tmp_path / ".cache/surrogates").glob("*.pt")
    assert robustvit.evaluate(cached, tmp_path / "d", "clean").rows[0].accuracy == 100


def test_a_target_is_never_scored_on_its_training_images_by_default(tmp_path):
    data = digit_folders(tmp_path / "d", range(200))
    robustvit.train(data, recipe="digits", steps=1)
    held_out = set(torch.load("ckpt.pt", weights_only=True)["data"]["held_out"])

    def scored(data, **options):
        summary = robustvit.evaluate("ckpt.pt", data, "clean", allow_chance=True, **options)
        return {row["image"] for row in outcome_rows(summary.folder)}

    assert len(held_out) == 20 and scored(None) == scored(data) == held_out
    moved = data.rename(tmp_path / "moved")
    (moved / held_out.pop()).unlink()
    assert scored(moved) == held_out
    assert len(scored(moved, split="all")) == 199
    (tmp_path / "resplit").mkdir()
    moved.rename(tmp_path / "resplit/test")
    assert len(scored("resplit")) == 19
    everything = robustvit.evaluate("ckpt.pt", "resplit", "clean", split="test", allow_chance=True)
    assert "chosen on 180 of these images" in (everything.folder / "report.md").read_text()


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
