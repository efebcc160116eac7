"""The branch must learn places from content alone."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from toys import seeded

import robustvit
from robustvit.models.jigsaw import JigsawBranch

PLACES = 16


def exchangeable(count):
    return torch.rand(count, 1, 8, 8)


def structured(count):
    brightness = torch.arange(PLACES).view(4, 4).repeat_interleave(2, 0).repeat_interleave(2, 1)
    return (brightness - 7.5) / 4 + 0.05 * torch.randn(count, 1, 8, 8)


def loss_after_training(images, with_positions=False):
    torch.manual_seed(0)
    vit = VisionTransformer(8, 2, in_chans=1, embed_dim=32, depth=1, num_heads=2)
    branch = JigsawBranch(vit, 0.5, with_positions)
    optimizer = torch.optim.Adam([*vit.parameters(), *branch.parameters()], 3e-3)

    def loss(count):
        _, placed, places = branch(vit, images(count), torch.rand(count, PLACES), classify=False)
        return F.cross_entropy(placed.flatten(0, 1), places.flatten())

    for _ in range(300):
        optimizer.zero_grad()
        loss(32).backward()
        optimizer.step()
    return loss(2000).item()


def test_no_position_leaks_when_patches_are_exchangeable():
    assert loss_after_training(exchangeable) == pytest.approx(math.log(PLACES), abs=0.01)


def test_the_same_experiment_sees_a_leak_when_there_is_one():
    assert loss_after_training(exchangeable, with_positions=True) < 0.2 * math.log(PLACES)


def test_structured_images_are_solved():
    assert loss_after_training(structured) < 0.3 * math.log(PLACES)


@pytest.mark.parametrize(
    ("ratio", "kept"), [(0, 196), (0.1, 176), (0.2, 156), (0.5, 98), (0.8, 39)]
)
def test_it_keeps_as_many_patches_as_the_authors_code(ratio, kept):
    vit = timm.create_model("deit_tiny_patch16_224", depth=1)
    x = torch.rand(2, 3, 224, 224, generator=seeded(0))
    found, placed, places = JigsawBranch(vit, ratio)(
        vit, x, torch.rand(2, 196, generator=seeded(1))
    )
    assert placed.shape == (2, kept, 196)
    assert all(len(set(row.tolist())) == kept for row in places)
    assert torch.allclose(vit.forward_head(found), vit(x), atol=1e-5)


def test_swin_places_its_49_final_tokens_in_row_major_order():
    swin = timm.create_model("swin_tiny_patch4_window7_224").eval()
    branch, x = JigsawBranch(swin, 0.5), torch.rand(1, 3, 224, 224, generator=seeded(0))
    _, placed, places = branch(swin, x, torch.rand(1, 49))
    assert places.tolist() == [list(range(49))]
    assert torch.allclose(
        placed[0, 7 * 2 + 5], branch.head(swin.forward_features(x)[0, 2, 5]), atol=1e-5
    )


def test_a_jigsaw_backbone_loads_into_plain_timm_with_identical_logits():
    robustvit.train(jigsaw=True, arch="deit-tiny", steps=2, batch_size=8)
    saved = torch.load("ckpt.pt", weights_only=True)
    plain = timm.create_model(
        saved["architecture"]["name"], **saved["architecture"]["options"]
    ).eval()
    plain.load_state_dict(saved["model"])
    x = torch.rand(4, 1, 8, 8, generator=seeded(0))
    (mean,), (std,) = saved["preprocessing"]["mean"], saved["preprocessing"]["std"]
    assert torch.equal(robustvit.load("ckpt.pt")(x), plain((x - mean) / std))
    assert sorted(saved["jigsaw"]) == [
        f"{layer}.{part}" for layer in "024" for part in ("bias", "weight")
    ]
