"""Attention maps against timm's own unfused attention, and puzzles against known answers."""

import copy
import csv
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy import stats
from torch.utils.data import TensorDataset
from toys import normalised, picture, seeded

import robustvit
from robustvit.analysis.statistics import mean_percent
from robustvit.inspection.solver import judged, rearranged
from robustvit.models.jigsaw import JigsawBranch

TINY = {"recipe": "digits", "embed_dim": 32, "depth": 1, "learning_rate": 6e-3, "device": "cpu"}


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


def test_the_assignment_is_the_best_of_all_permutations_and_pairs_are_counted_by_hand():
    draws = np.random.default_rng(0)
    scores, order = draws.normal(size=(20, 6, 6)), draws.random((20, 6)).argsort(1)
    solved = judged(scores, order, (2, 3))
    touching = [(0, 1), (1, 2), (3, 4), (4, 5), (0, 3), (1, 4), (2, 5)]
    for at in range(20):
        of_piece = {piece: scores[at, slot] for slot, piece in enumerate(order[at])}
        best = max(permutations(range(6)), key=lambda p: sum(of_piece[i][p[i]] for i in range(6)))
        assert tuple(solved.placed[at]) == best
        wins = {
            (i, j): of_piece[i][i] + of_piece[j][j] > of_piece[i][j] + of_piece[j][i]
            for i, j in permutations(range(6), 2)
        }
        assert solved.pairs[at] == pytest.approx(np.mean(list(wins.values())))
        assert solved.neighbours[at] == pytest.approx(np.mean([wins[pair] for pair in touching]))


def test_pieces_move_whole_and_row_by_row():
    x = torch.arange(24.0).view(1, 1, 4, 6)
    moved = rearranged(x, torch.tensor([[5, 1, 2, 3, 4, 0]]), (2, 3))
    assert torch.equal(moved[..., :2, :2], x[..., 2:, 4:]) and torch.equal(
        moved[..., 2:4], x[..., 2:4]
    )


def shades(count, ordered, seed):
    """4×4 flat patches. Ordered, they grow brighter from the first place to the last."""
    levels = torch.rand(count, 16, generator=seeded(seed))
    levels = (torch.arange(16) + 0.3 * levels) / 16 if ordered else levels
    x = levels.view(count, 1, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3)
    return TensorDataset(x, torch.arange(count) % 2)


def test_ordered_images_are_rebuilt_and_images_without_order_give_chance():
    robustvit.train(shades(300, True, 0), objective="pretext", mask_ratio=0, steps=150, **TINY)
    solved = robustvit.inspect_puzzle("ckpt.pt", shades(50, True, 1), out="ordered")
    assert solved.figures["placed"][0] > 95 and solved.by_position.min() > 80
    assert "these images have one" in Path("ordered/puzzle.md").read_text()
    assert len(list(csv.DictReader(Path("ordered/positions.csv").read_text().splitlines()))) == 16

    # In a blank image every score ties, and an assignment would fall back on the pieces' order.
    blank = TensorDataset(torch.zeros(400, 1, 8, 8), torch.arange(400) % 2)
    for data in (shades(400, False, 2), blank):
        result = robustvit.inspect_puzzle("ckpt.pt", data, show=1)
        assert result.figures["placed"][0] == pytest.approx(100 / 16, abs=1.2)
        assert result.figures["pairs"][0] == pytest.approx(50, abs=1.5)
        assert "nothing to learn" in result.verdict


def test_the_interval_of_a_mean_is_students():
    shares = np.random.default_rng(0).random(30)
    assert mean_percent(shares)[1:] == pytest.approx(
        stats.ttest_1samp(100 * shares, 0).confidence_interval()
    )


def test_the_authors_files_and_swin_solve_puzzles_too(tmp_path):
    Image.new("RGB", (70, 70)).save("one.jpg")
    for arch, grid in (("deit_tiny_patch16_224", 4), ("swin_tiny_patch4_window7_224", 2)):
        network = timm.create_model(arch, img_size=64)
        head = JigsawBranch(network, 0).head.state_dict()
        torch.save(
            {"net": network.state_dict() | {f"jigsaw.{k}": v for k, v in head.items()}}, "w.pth"
        )
        result = robustvit.inspect_puzzle("w.pth", "one.jpg", arch=arch, size=64)
        assert result.by_position.shape == (grid, grid) and "too few" in result.verdict
    assert "saw where they lay" in result.notes[0]


def test_labels_and_annotations_are_no_obstacle_but_training_images_are_counted(
    tmp_path, digits_checkpoint
):
    for name in ("a/x.png", "a/trip/y.png", "b/images/x.png", "b/annotations/x.png"):
        picture(tmp_path / name)
    for folder in "ab":
        (tmp_path / folder / "notes.csv").write_text("day,weather")
    assert [robustvit.inspect_puzzle(digits_checkpoint, folder).n for folder in "ab"] == [2, 1]
    seen = robustvit.inspect_puzzle(digits_checkpoint, split="train", limit=20, show=1)
    assert "trained or chosen on 20 of these" in " ".join(seen.notes)


def test_a_targets_pixels_do_not_depend_on_its_neighbours_size(digits_checkpoint):
    larger = timm.create_model("deit_tiny_patch16_224", img_size=32, depth=1)
    (alone,) = robustvit.inspect_attention(digits_checkpoint, limit=1)
    views = robustvit.inspect_attention([larger, digits_checkpoint], limit=1, size=32)
    assert np.array_equal(views[1].maps, alone.maps)


def test_the_commands_run_and_name_what_a_model_lacks(command, digits_checkpoint):
    status, out, _ = command(f"inspect puzzle --target {digits_checkpoint} --show 2 --out p")
    assert status == 0 and "n = 359" in out and "these images have one" in out
    assert command(f"inspect attention --target {digits_checkpoint} --limit 1")[0] == 0
    robustvit.train(steps=1, out="plain.pt", **TINY)
    for line, cause in [
        ("puzzle --target plain.pt", "plain.pt has no jigsaw head"),
        (f"puzzle --target {digits_checkpoint} --mean 0.1", "no effect"),
        ("attention --target toys:hard_model --data digits", "need a ViT"),
        ("attention --target plain.pt --attack pdg", "did you mean pgd"),
        ("attention --target plain.pt --eps 4/255", "without --attack"),
        ("attention --target plain.pt --limit 65", "from 1 to 64"),
        ("attention --target plain.pt --resolution 9", "multiple of"),
    ]:
        status, _, err = command(f"inspect {line}")
        assert status == 1 and cause in err
