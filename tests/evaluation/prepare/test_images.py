import torch
from toys import (
    digit_folders,
    outcome_rows,
)

import robustvit


def test_a_target_is_never_scored_on_its_training_images_by_default(tmp_path):
    data = digit_folders(tmp_path / "d", range(200))
    robustvit.train(data, recipe="digits", steps=1)
    held_out = set(torch.load("ckpt.pt", weights_only=True)["data"]["held_out"])

    def scored(data, **options):
        summary = robustvit.evaluate("ckpt.pt", data, "clean", allow_chance=True, **options)
        return {row["image"] for row in outcome_rows(summary.folder)}

    assert len(held_out) == 20 and scored(None) == scored(data) == held_out
    moved = data.rename(tmp_path / "moved")
    (moved / held_out.pop()).unlink()
    assert scored(moved) == held_out
    assert len(scored(moved, split="all")) == 199
    (tmp_path / "resplit").mkdir()
    moved.rename(tmp_path / "resplit/test")
    assert len(scored("resplit")) == 19
    everything = robustvit.evaluate("ckpt.pt", "resplit", "clean", split="test", allow_chance=True)
    assert "chosen on 180 of these images" in (everything.folder / "report.md").read_text()
