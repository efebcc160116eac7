import socket

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import ended
from scenes import QUICK, write_scenes

import robustvit
from robustvit import RobustvitError
from robustvit.config.recipe import read_recipe
from robustvit.training.optimization import Schedule
from robustvit.training.trainer import Trainer


def test_the_encoder_keeps_its_weights_under_resized_positions(scenes, encoder):
    options = QUICK | {"steps": 1, "learning_rate": 0, "final_rate": 0}
    model = robustvit.train_segmenter(scenes, init=encoder, **options).model
    donor = torch.load(encoder)["model"]
    assert torch.equal(model["encoder.blocks.0.attn.qkv.weight"], donor["blocks.0.attn.qkv.weight"])
    grid = donor["pos_embed"][:, 1:].mT.unflatten(2, (4, 4))
    expected = F.interpolate(grid, 8, mode="bilinear").flatten(2).mT
    torch.testing.assert_close(model["encoder.pos_embed"][:, 1:], expected)


def test_the_rate_falls_as_segmenters_polynomial():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    Schedule(optimizer, read_recipe("segmenter").optimization, 8, 1000, 10).set(750)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-5 + (1e-3 - 1e-5) * 0.25**0.9)


def test_a_stopped_run_resumes_to_the_same_weights_but_not_on_other_annotations(
    tmp_path, encoder, monkeypatch
):
    data = write_scenes(tmp_path / "d", {"": 12})
    options, step = QUICK | {"init": encoder, "steps": 4, "validate_every": 2}, Trainer.step

    def failing(self, number, stream):
        if number == 3:
            raise KeyboardInterrupt
        return step(self, number, stream)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", failing)
        robustvit.train_segmenter(data, **options)
    resumed = robustvit.train_segmenter(data, **options).model
    unbroken = robustvit.train_segmenter(data, out="unbroken.pt", **options).model
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert robustvit.evaluate_segmenters("segmenter.pt").counts.shape[1] == 1  # the held-out image
    Image.new("L", (22, 22), 1).save(data / "annotations/ADE_0.png")
    with pytest.raises(RobustvitError, match="other data"):
        robustvit.train_segmenter(data, **options)


def test_two_ranks_train_and_pool_their_counts(fork, scenes, encoder, tmp_path):
    line = f"segment train --data {scenes} --init {encoder} --set input_size=16 --set steps=2"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [
        fork(line, log=rank, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", **meeting) for rank in "01"
    ]
    assert [ended(process, rank)[0] for rank, process in zip("01", ranks, strict=True)] == [0, 0]
    alone = robustvit.evaluate_segmenters("segmenter.pt", show=1).figure("segmenter.pt", "mean_iou")
    assert torch.load("segmenter.pt")["training"]["test"]["mean_iou"] == pytest.approx(alone[0])
