"""Other programs' checkpoints, and the user's own checkpoints.yaml."""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict, deque
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
from toys import normalised, seeded

import robustvit
from robustvit import RobustvitError
from robustvit.config.named_models import download_place
from robustvit.config.preprocessing import Preprocessing
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.jigsaw import JigsawBranch
from robustvit.models.loading import load_all
from robustvit.utils.files import bundled

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def same_logits(model, network, x=X):
    return torch.allclose(model(x), network(normalised(x)), atol=1e-5)


def small(name="test_resnet", seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model(name, num_classes=7, **options).eval()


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
    with pytest.raises(RobustvitError, match=r"fit none.*package\.module:function"):
        robustvit.load("w.pth")


def test_a_vits_input_size_comes_from_its_positions():
    network = small("deit_tiny_patch16_224", img_size=64)
    torch.save(network.state_dict(), "w.pth")
    assert same_logits(robustvit.load("w.pth", arch="deit-tiny"), network, X[:, :, :64, :64])


def test_timms_own_saver_gives_the_architecture_the_preprocessing_and_the_ema():
    network, ema = small(), ModelEmaV3(small(seed=1))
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


def test_lightnings_wrapper_settings_and_ema(pickled_class):
    plain, average = small(), small(seed=1)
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


def test_saved_settings_are_read_where_they_are_clear_and_asked_for_where_not():
    weights = small().state_dict()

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


def test_one_target_can_decline_a_shared_ema():
    plain, average = small(), small(seed=1)
    torch.save({"model": plain.state_dict(), "model_ema": average.state_dict()}, "w.pth")
    both = load_all(["a=w.pth::ema=false", "b=w.pth"], {"arch": "test_resnet", "ema": True})
    assert [torch.equal(model.network(X), plain(X)) for model in both] == [True, False]


def test_no_network_and_no_normalisation_is_passed_over_in_silence():
    teacher, student = small(), small(seed=1)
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


def with_head(network):
    return network.state_dict() | prefixed("jigsaw.", JigsawBranch(network, 0.5).head)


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
    network = small("swin_tiny_patch4_window7_224")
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
        [small("deit_tiny_patch16_224", seed, img_size=32) for seed in (1, 2)],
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


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_loading_runs_no_code():
    network = small()
    for call in ((subprocess.call, (["mkdir", "sprung"],)), (eval, ("open('sprung', 'w')",))):
        torch.save({"model": network.state_dict(), "hook": Trap(*call)}, "w.pth")
        assert torch.equal(robustvit.load("w.pth", arch="test_resnet").network(X), network(X))
    for save, cause in [
        (lambda: torch.save({"model": Trap(os.mkdir, ("sprung",))}, "w.pth"), "could run code"),
        (lambda: torch.save(network, "w.pth"), "whole pickled model"),
        (lambda: torch.save({"model": network}, "w.pth"), "whole pickled model"),
        (lambda: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("w.pth"), "TorchScript"),
    ]:
        save()
        with pytest.raises(RobustvitError, match=cause):
            robustvit.load("w.pth", arch="test_resnet")
    assert not Path("sprung").exists()
    sly = Architecture("resnet18", {"checkpoint_path": "w.pth"})
    Checkpoint({}, sly, ("a", "b"), Preprocessing()).save(Path("sly.pt"))
    with pytest.raises(RobustvitError, match="unknown key checkpoint_path"):
        robustvit.load("sly.pt")


def test_a_users_checkpoints_yaml_adds_to_ours(command, digits_checkpoint, monkeypatch):
    network = small()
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


def test_a_checkpoint_from_a_later_release_says_so(digits_checkpoint):
    torch.save(torch.load(digits_checkpoint, weights_only=True) | {"format_version": 99}, "c.pt")
    with pytest.raises(RobustvitError, match="upgrade robustvit"):
        robustvit.load("c.pt")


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
