from pathlib import Path

import pytest
import timm
import torch
from toys import normalised, seeded, small_network

import robustvit
from robustvit import RobustvitError
from robustvit.config.named_models import download_place, named_models
from robustvit.utils.files import bundled

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


def test_a_users_checkpoints_yaml_adds_to_ours(command, digits_checkpoint, monkeypatch):
    network = small_network()
    Path("lab/weights").mkdir(parents=True)
    torch.save(network.state_dict(), "lab/weights/w.pth")
    Path("lab/models.yaml").write_text(
        "\ufeffmine:\r\n  file: weights\\w.pth\r\n  arch: test_resnet\r\n"
        "  classes: [a, b, c, d, e, f, g]\r\n  preprocessing: {mean: 128/255, std: 5e-1}\r\n"
    )
    with monkeypatch.context() as patch:
        patch.setenv("ROBUSTVIT_CHECKPOINTS", "lab/models.yaml")
        model = robustvit.load("mine")
    assert torch.allclose(model(X), network((X - 128 / 255) / 0.5), atol=1e-5)
    assert (model.name, model.classes) == ("mine", tuple("abcdefg"))

    ours = bundled("checkpoints.yaml").read_text()
    Path("checkpoints.yaml").write_text(f"{ours}\nbest: {{file: {digits_checkpoint}}}")
    assert {"best", "deit-small"} <= set(command("list")[1].split())
    line = "attack --suite blackbox-transfer --only best/fgsm --limit 20 --target best"
    assert "best/fgsm" in command(f"{line} --surrogate best")[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mine: {file: w.pth, arc: resnet18}", "mine: unknown key arc; did you mean arch"),
        ("mine: {file: w.pth, preprocessing: {meen: 0.5}}", "preprocessing: .* did you mean mean"),
        ("mine: {file: w.pth, preprocessing: {mean: 127.5}}", r"\[0,1\] pixel scale"),
        ("mine: {file: w.pth, top1: 0.79}", "in percent"),
        ("mine: {timm: resnet18, arch: resnet50}", "no effect beside timm"),
        ("deit-small: {file: w.pth}", "deit-small is one of robustvit's"),
    ],
)
def test_a_mistake_in_checkpoints_yaml_is_named_before_any_model_loads(no_downloads, text, cause):
    Path("checkpoints.yaml").write_text(text)
    with pytest.raises(RobustvitError, match=rf"checkpoints\.yaml: .*{cause}"):
        robustvit.load("deit-tiny")
    assert not no_downloads


def test_a_released_checkpoint_says_where_to_put_it_and_then_loads():
    with pytest.raises(RobustvitError, match=r"drive\.google\.com.*jigsaw-deit-small\.pth"):
        robustvit.load("jigsaw-deit-small")
    network = timm.create_model("deit_small_patch16_224").eval()
    download_place("jigsaw-deit-small").parent.mkdir(parents=True)
    torch.save(
        {"model": network.state_dict() | {"jigsaw.4.bias": torch.ones(196)}},
        download_place("jigsaw-deit-small"),
    )
    model = robustvit.load("jigsaw-deit-small")
    assert torch.allclose(model(X), network(normalised(X)), atol=1e-5)
    assert model.preprocessing.crop_pct == 0.875


def test_every_named_model_is_one_that_timm_knows():
    for entry in named_models().values():
        assert timm.get_pretrained_cfg(entry.timm or entry.arch).num_classes == 1000
