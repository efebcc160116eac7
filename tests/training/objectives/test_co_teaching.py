import numpy as np
import pytest
import torch

import robustvit
from robustvit.config.recipe import read_recipe
from robustvit.data.source import DataSource
from robustvit.training.batches import Batches
from robustvit.training.initial_model import initial_model
from robustvit.training.objectives import make_objective

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}


def test_co_teaching_passes_low_loss_images_to_the_peer(digits_checkpoint):
    recipe = read_recipe("digits", {"objective": "co-teaching", "forget_rate": 0.25, "mixup": 0})
    start = initial_model(recipe, tuple("0123456789"), (1, 8, 8), [digits_checkpoint] * 2)
    images = DataSource("digits").open()
    batch = Batches(images, images.classes, start.model.preprocessing, recipe, 0)[0, np.arange(32)]
    corrupted = torch.arange(64) % 8 == 0
    batch.label[corrupted] = (batch.label[corrupted] + 5) % 10
    for_first, for_second, _ = make_objective(start, recipe).prepare(batch, 0, 0.5)
    assert len(for_first) == len(for_second) == 24
    assert set(for_first.key.tolist()) < set(batch.key[32:].tolist())
    assert torch.isin(batch.key[corrupted], torch.cat([for_first.key, for_second.key])).sum() <= 1


def test_a_co_taught_pair_is_a_target_that_averages_truncated_logits(digits_checkpoint):
    robustvit.train(steps=100, seed=1, out="other.pt", **TINY)
    options = {
        "objective": "co-teaching",
        "jigsaw": True,
        "learning_rate": 5e-4,
        "validate_every": 10,
    }
    pair = robustvit.train(init=[digits_checkpoint, "other.pt"], steps=20, device="cpu", **options)
    assert pair.training["history"][0]["step"] == 0
    model, x = robustvit.load("ckpt.pt"), torch.rand(3, 1, 8, 8)
    kept = int(model.network.kept_features)
    each = [
        net.forward_features(model.normalize(x))[:, 0, :kept] @ net.head.weight[:, :kept].T
        + net.head.bias
        for net in model.network.nets
    ]
    assert torch.allclose(model(x), sum(each) / 2, atol=1e-5)
    clean, attacked = robustvit.evaluate("ckpt.pt", suite="whitebox", only="pgd7-16").rows
    assert attacked.accuracy < clean.accuracy == pytest.approx(pair.training["test"]["top1"])


def test_co_teaching_forgets_the_same_images_however_the_batch_is_cut(digits_checkpoint):
    options = {
        "objective": "co-teaching",
        "init": [digits_checkpoint] * 2,
        "steps": 2,
        "device": "cpu",
    }
    whole, cut = (robustvit.train(micro_batch=n, out=f"{n}.pt", **options) for n in (64, 4))
    assert cut.training["history"][-1] == pytest.approx(whole.training["history"][-1], abs=1e-3)
