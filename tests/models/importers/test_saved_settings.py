import argparse

import numpy as np
import pytest
import torch
from timm.utils import CheckpointSaver, ModelEmaV3
from toys import seeded, small_network

import robustvit
from robustvit import RobustvitError

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


def test_timms_own_saver_gives_the_architecture_the_preprocessing_and_the_ema():
    network, ema = small_network(), ModelEmaV3(small_network(seed=1))
    args = argparse.Namespace(
        model="test_resnet", mean=[0.1] * 3, std=[0.2] * 3, crop_pct=0.8, input_size=[3, 96, 96]
    )
    optimizer = torch.optim.Adam(network.parameters())
    network(X).sum().backward()
    optimizer.step()
    CheckpointSaver(network, optimizer, args, ema, checkpoint_dir=".").save_checkpoint(0, 1.0)
    for expected, use_ema in ((network, False), (ema.module, True)):
        model = robustvit.load("last.pth.tar", ema=use_ema)
        assert torch.allclose(model(X), expected((X - 0.1) / 0.2), atol=1e-5)
        assert (model.preprocessing.size, model.preprocessing.crop_pct) == ((96, 96), 0.8)
    assert "unused: state_dict_ema" in robustvit.load("last.pth.tar").account

    args.model_kwargs = {"act_layer": "gelu"}
    torch.save({"state_dict": network.state_dict(), "args": args}, "w.pth")
    with pytest.raises(RobustvitError, match="built with act_layer"):
        robustvit.load("w.pth")


def test_saved_settings_are_read_where_they_are_clear_and_asked_for_where_not():
    weights = small_network().state_dict()

    def preprocessing(**around):
        torch.save({"state_dict": weights, "arch": "test_resnet"} | around, "w.pth")
        return robustvit.load("w.pth").preprocessing

    usual = preprocessing()
    assert preprocessing(hyper_parameters={"std": 0.1}) == usual
    nested = preprocessing(hyper_parameters={"cfg": {"mean": 0.3, "std": 0.2, "img_size": 96}})
    assert (nested.mean, nested.std, nested.size) == ((0.3,), (0.2,), (96, 96))
    reference = preprocessing(args=argparse.Namespace(val_crop_size=176, val_resize_size=220))
    assert (reference.size, reference.crop_pct) == ((176, 176), 0.8)
    assert preprocessing(args=argparse.Namespace(repeated_aug=True)).std == (0.229, 0.224, 0.225)
    with pytest.raises(RobustvitError, match="give mean= and std="):
        preprocessing(hyper_parameters={"mean": np.zeros(3), "std": np.ones(3)})
