from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image
from toys import normalised, picture, same_logits, seeded

import robustvit

X = torch.rand(1, 3, 224, 224, generator=seeded(0))


def shaken(network):
    """New networks have BatchNorms that do nothing, and so outputs near zero."""
    network.train()(normalised(X).repeat(2, 1, 1, 1))
    return network.eval()


@pytest.mark.parametrize(
    "name", ["mobilenet_v3_small", "squeezenet1_1", "regnet_x_400mf", "mnasnet0_5"]
)
def test_its_weights_load_with_its_name(name):
    network = shaken(torchvision.models.get_model(name, num_classes=7))
    torch.save({f"module.{k}": v for k, v in network.state_dict().items()}, "w.pth")
    assert same_logits(robustvit.load("w.pth", arch=f"torchvision:{name}"), network, X)


def test_weights_that_only_torchvision_has_need_no_name():
    network = shaken(torchvision.models.mobilenet_v3_small())
    torch.save(network.state_dict(), "w.pth")
    model = robustvit.load("w.pth")
    assert same_logits(model, network, X) and "torchvision:mobilenet_v3_small" in model.account


def test_a_name_brings_the_published_weights_and_their_preprocessing(monkeypatch):
    network, asked = torchvision.models.squeezenet1_1().eval(), []
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url",
        lambda url, **_: asked.append(url) or network.state_dict(),
    )
    model = robustvit.load("torchvision:squeezenet1_1")
    path = picture(Path("p.png"), size=(400, 300))
    x, _ = robustvit.load_images(path, model)
    assert asked == [weights.url] and same_logits(model, network, x)
    torch.testing.assert_close(model.normalize(x)[0], weights.transforms()(Image.open(path)))


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet5O", "did you mean torchvision:resnet50"), ("resnet50.V9", "has no weights V9")],
)
def test_an_unknown_name_gets_a_suggestion(name, message):
    with pytest.raises(robustvit.RobustvitError, match=message):
        robustvit.load(f"torchvision:{name}")


def test_mmpretrains_resnet_loads_as_timms():
    network = shaken(timm.create_model("resnet18"))
    renamed = {
        ("head." if k.startswith("fc.") else "backbone.") + k: v
        for k, v in network.state_dict().items()
    }
    torch.save({"meta": {"epoch": 100}, "state_dict": renamed}, "mm.pth")
    assert same_logits(robustvit.load("mm.pth", arch="resnet18"), network, X)
