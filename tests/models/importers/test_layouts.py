import argparse
import re
import sys
from collections import defaultdict, deque
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
from torch import nn
from toys import normalised, same_logits, seeded, small_network

import robustvit
from robustvit import RobustvitError
from robustvit.models.jigsaw import JigsawBranch

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.fixture
def pickled_class(monkeypatch):
    """A class that a file can name, of a library that is not installed when it is read."""

    def make(path, base=dict):
        module, _, name = path.rpartition(".")
        for end in re.finditer(r"\.|$", module):
            part = module[: end.start()]
            monkeypatch.setitem(sys.modules, part, ModuleType(part))
        setattr(sys.modules[module], name, type(name, (base,), {"__module__": module}))
        return getattr(sys.modules[module], name)

    return make


def with_head(network):
    return network.state_dict() | prefixed("jigsaw.", JigsawBranch(network, 0.5).head)


def test_lightnings_wrapper_settings_and_ema(pickled_class):
    plain, average = small_network(), small_network(seed=1)
    settings = pickled_class("lightning.fabric.utilities.data.AttributeDict")(
        model_name="test_resnet",
        root=Path("data"),
        counts=np.arange(3),
        seen=defaultdict(list, a=[1]),
        recent=deque([1]),
        loss=nn.CrossEntropyLoss(),
        mean=timm.data.IMAGENET_DEFAULT_MEAN,
        std=timm.data.IMAGENET_DEFAULT_STD,
    )
    around = {
        "hyper_parameters": settings,
        "callbacks": {"ModelCheckpoint": {"best_k_models": {"a.ckpt": torch.tensor(0.5)}}},
    }
    weights = prefixed("model._orig_mod.", plain) | {"criterion.weight": torch.ones(7)}
    for content in (
        {"state_dict": weights | prefixed("model_ema.module.", average)},
        {"state_dict": prefixed("model.", average), "current_model_state": weights},
    ):
        torch.save(around | content, "w.ckpt")
        assert same_logits(robustvit.load("w.ckpt"), plain)
        assert same_logits(robustvit.load("w.ckpt", ema=True), average)
        assert "criterion.weight" in robustvit.load("w.ckpt").account


def test_no_network_and_no_normalisation_is_passed_over_in_silence():
    teacher, student = small_network(), small_network(seed=1)
    options = {"arch": "test_resnet", "mean": 0, "std": 1}
    torch.save({"teacher": teacher.state_dict(), "student": student.state_dict()}, "w.pth")
    with pytest.raises(RobustvitError, match=r"teacher, student.*weights_key="):
        robustvit.load("w.pth", **options)
    with pytest.raises(RobustvitError, match="no EMA weights"):
        robustvit.load("w.pth", ema=True, **options)
    assert torch.equal(robustvit.load("w.pth::weights-key=student", **options)(X), student(X))

    torch.save(prefixed("net.", teacher) | {"normalize.mean": torch.ones(3)}, "w.pth")
    with pytest.raises(RobustvitError, match=r"may change the outputs: normalize\.mean"):
        robustvit.load("w.pth", **options)
    assert torch.equal(robustvit.load("w.pth", weights_key="net", **options)(X), teacher(X))


def test_the_authors_deit_and_noisy_label_layouts_need_no_option(deit):
    args = argparse.Namespace(model="jigsaw_tiny_patch16_224", input_size=224, repeated_aug=True)
    for content in (
        {"model": with_head(deit), "model_ema": with_head(deit), "args": args, "epoch": 299},
        {"model": deit.state_dict(), "args": args},
        {"net": {f"module.{key}": value for key, value in with_head(deit).items()}},
    ):
        torch.save(content, "w.pth")
        model = robustvit.load("w.pth")
        assert same_logits(model, deit) and model.preprocessing.crop_pct == 0.875
    assert "unused: the jigsaw head" in model.account


def test_the_authors_swin_layout_has_microsofts_names_and_a_yacs_config(pickled_class):
    network = small_network("swin_tiny_patch4_window7_224")
    weights = {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}
    for key, value in with_head(network).items():
        for stage in (1, 2, 3):
            key = key.replace(f"layers.{stage}.downsample", f"layers.{stage - 1}.downsample")
        weights[key.replace("head.fc.", "head.")] = value
        if "bias_table" in key:
            weights[key.replace("bias_table", "index")] = torch.zeros(49, 49, dtype=torch.long)
    node = pickled_class("yacs.config.CfgNode")
    config = node(DATA=node(IMG_SIZE=224, INTERPOLATION="bicubic"))
    config.__dict__["__immutable__"] = True
    torch.save({"model": weights, "config": config, "max_accuracy": 83.6}, "w.pth")
    assert same_logits(robustvit.load("w.pth"), network)
    wider = {"layers.0.blocks.0.attn.relative_position_bias_table": torch.zeros(23 * 23, 3)}
    torch.save({"model": weights | wider}, "w.pth")
    with pytest.raises(RobustvitError, match=r"wrong shape: .*bias_table"):  # never resized
        robustvit.load("w.pth", arch="swin-tiny")


def test_the_authors_co_taught_pair_averages_logits_at_the_given_features():
    nets, x = (
        [small_network("deit_tiny_patch16_224", seed, img_size=32) for seed in (1, 2)],
        X[:, :, :32, :32],
    )
    for number, network in enumerate(nets, 1):
        torch.save({"net": with_head(network)}, f"netBest{number}.pth")
    each = [
        n.forward_features(normalised(x))[:, 0, :35] @ n.head.weight[:, :35].T + n.head.bias
        for n in nets
    ]
    pair = robustvit.load("netBest1.pth::peer=netBest2.pth::features=35")
    assert torch.allclose(pair(x), sum(each) / 2, atol=1e-5)
    assert "one network of a co-taught pair" in robustvit.load("netBest1.pth").notes[0]
