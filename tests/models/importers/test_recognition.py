import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from toys import same_logits, seeded, small_network

import robustvit
from robustvit import RobustvitError

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


@pytest.mark.parametrize(
    "save",
    [
        lambda net: torch.save(net.state_dict(), "w.pth"),
        lambda net: torch.save(nn.DataParallel(net).state_dict(), "w.pth"),
        lambda net: torch.save(torch.compile(nn.DataParallel(net)).state_dict(), "w.pth"),
        lambda net: torch.save({"mine": {"best": net.state_dict()}, "epoch": 3}, "w.pth"),
        lambda net: torch.save(
            {"model": net.state_dict(), "top1": np.float64(1), "args": argparse.Namespace(lr=1)},
            "w.pth",
            _use_new_zipfile_serialization=False,
        ),
        lambda net: save_file(net.state_dict(), "w.SAFETENSORS"),
    ],
    ids=["bare", "parallel", "compiled", "nested", "old", "safetensors"],
)
def test_torchvisions_resnet_is_known_by_its_tensors_however_it_is_wrapped(save):
    network = torchvision.models.resnet18(num_classes=7).eval()
    save(network)
    model = robustvit.load(*Path().glob("w.*"))
    assert same_logits(model, network.cpu())
    assert "resnet18 by its tensors" in model.account and "assumed" in model.account


def test_tensors_that_do_not_settle_the_architecture_ask_for_it(deit):
    torch.save(deit.state_dict(), "w.pth")
    with pytest.raises(RobustvitError, match=r"deit_tiny_patch16_224, vit_tiny_patch16_224.*arch="):
        robustvit.load("w.pth")
    assert same_logits(robustvit.load("w.pth", arch="deit-tiny"), deit)
    assert robustvit.load("w.pth", arch="vit_tiny_patch16_224").preprocessing.mean == (0.5,) * 3
    torch.save(nn.Sequential(nn.Linear(2, 2)).state_dict(), "w.pth")
    with pytest.raises(RobustvitError, match=r"fit no arch.*package\.module:function"):
        robustvit.load("w.pth")


def test_a_vits_input_size_comes_from_its_positions():
    network = small_network("deit_tiny_patch16_224", img_size=64)
    torch.save(network.state_dict(), "w.pth")
    assert same_logits(robustvit.load("w.pth", arch="deit-tiny"), network, X[:, :, :64, :64])
