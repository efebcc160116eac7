import copy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from toys import normalised, seeded

import robustvit


def unfused_attention(vit, x, joined):
    """What passes through timm's attention dropout. Joined, the block is built with one head."""
    vit, seen = copy.deepcopy(vit), []
    last = vit.blocks[-1]
    if joined:
        wide = timm.layers.Attention(vit.embed_dim, num_heads=1, qkv_bias=True)
        wide.load_state_dict(last.attn.state_dict())
        last.attn = wide
    last.attn.fused_attn = False
    last.attn.attn_drop.register_forward_hook(lambda *call: seen.append(call[2]))
    vit(x)
    return seen[0][:, :, 0, vit.num_prefix_tokens :].detach()


@pytest.mark.parametrize("arch", ["deit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_maps_are_timms_own_attention(arch):
    torch.manual_seed(0)
    vit = timm.create_model(arch, img_size=(32, 48), depth=2, num_classes=5).eval()
    vit.blocks[-1].attn.qkv.weight.data *= 5  # new weights attend almost evenly
    x = torch.rand(2, 3, 32, 48, generator=seeded(0))
    shape = {
        "size": (32, 48),
        "mean": timm.data.IMAGENET_DEFAULT_MEAN,
        "std": timm.data.IMAGENET_DEFAULT_STD,
    }
    apart = unfused_attention(vit, normalised(x), joined=False)
    expected = {
        "apart": apart,
        "averaged": apart.mean(1, keepdim=True),
        "joined": unfused_attention(vit, normalised(x), joined=True),
    }
    assert not torch.allclose(expected["joined"], expected["averaged"], atol=0.01)
    for heads, maps in expected.items():
        robustvit.inspect_attention(
            vit, TensorDataset(x, torch.arange(2)), heads=heads, out=heads, **shape
        )
        saved = torch.from_numpy(np.load(f"{heads}/attention.npz")["maps_0"])
        torch.testing.assert_close(saved, maps.unflatten(2, (2, 3)), atol=1e-5, rtol=1e-4)


def test_each_target_is_shown_clean_and_under_its_own_whole_attack(digits_checkpoint):
    targets = [f"$a_{{={digits_checkpoint}", f"b={digits_checkpoint}"]
    views = robustvit.inspect_attention(targets, attack="pgd", eps="40/255", limit=3, out="out")
    assert [(view.target, view.state) for view in views[:3]] == [
        ("$a_{", "clean"),
        ("$a_{", "pgd7-40"),
        ("b", "clean"),
    ]
    clean, attacked = views[:2]
    change = np.abs(attacked.pixels - clean.pixels).max(axis=(1, 2, 3))
    assert change == pytest.approx(40 / 255, abs=1e-6)
    model = robustvit.load(digits_checkpoint)
    x = torch.from_numpy(attacked.pixels)
    expected = unfused_attention(model.network, model.normalize(x), joined=True)
    assert np.allclose(attacked.maps.reshape(expected.shape), expected, atol=1e-5)
    assert [int(text[0]) for text in attacked.captions] == model(x).argmax(1).tolist()
    width, height = Image.open("out/attention.png").size
    assert width > 1.8 * height  # seven columns, and three rows


def test_a_higher_resolution_gives_finer_maps_and_leaves_the_model_alone(digits_checkpoint):
    model = robustvit.load(digits_checkpoint)
    (view,) = robustvit.inspect_attention(model, "digits", resolution=16, limit=1)
    assert view.maps.shape == (1, 1, 8, 8) and model.network.pos_embed.shape[1] == 17


def test_a_targets_pixels_do_not_depend_on_its_neighbours_size(digits_checkpoint):
    larger = timm.create_model("deit_tiny_patch16_224", img_size=32, depth=1)
    (alone,) = robustvit.inspect_attention(digits_checkpoint, limit=1)
    views = robustvit.inspect_attention([larger, digits_checkpoint], limit=1, size=32)
    assert np.array_equal(views[1].maps, alone.maps)
