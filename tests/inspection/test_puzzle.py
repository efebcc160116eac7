import csv
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from toys import picture, seeded

import robustvit
from robustvit.models.jigsaw import JigsawBranch

TINY = {"recipe": "digits", "embed_dim": 32, "depth": 1, "learning_rate": 6e-3, "device": "cpu"}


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
