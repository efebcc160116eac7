import shutil

import pytest
from toys import digit_folders

import robustvit
from robustvit import RobustvitError

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}


def test_pretext_needs_no_labels_and_its_backbone_is_fine_tuned(tmp_path):
    for path in digit_folders(tmp_path / "d", range(400)).glob("*/*.png"):
        (tmp_path / "flat").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / "flat")
    pre = robustvit.train(
        tmp_path / "flat", recipe="digits", objective="pretext", steps=150, out="pre.pt", **TINY
    )
    assert pre.training["test"]["jigsaw_accuracy"] > 3 * 100 / 16
    with pytest.raises(RobustvitError, match="init="):
        robustvit.load("pre.pt")
    assert robustvit.train(init="pre.pt", steps=150, device="cpu").training["test"]["top1"] > 50


def test_adversarial_training_buys_robustness(digits_checkpoint):
    robust = {}
    for out, eps in (("plain.pt", None), ("hardened.pt", "14/255")):
        robustvit.train(
            init=digits_checkpoint,
            steps=120,
            adversarial=eps,
            jigsaw=True,
            out=out,
            learning_rate=6e-3,
            device="cpu",
        )
        robust[out] = (
            robustvit.evaluate(out, suite="whitebox", only="pgd7*", eps="14/255").rows[1].accuracy
        )
    assert robust["hardened.pt"] > robust["plain.pt"] + 3
