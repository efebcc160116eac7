import csv
import math
import signal
import time
from pathlib import Path

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from toys import finish, read_checkpoint

import robustvit
from robustvit import RobustvitError
from robustvit.training.objectives.supervised import Supervised

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}


# Everything that draws random numbers, apart from drop path.
BUSY = (
    "--jigsaw --device cpu --batch-size 12 --set embed_dim=16 --set depth=2 --set augment=crop "
    "--set cutmix=1 --set erasing=0.3 --set rand_augment=rand-m9 --set repeats=3 "
    "--set ema_decay=0.9"
)


def weights(path):
    return {key: read_checkpoint(path)[key] for key in ("model", "jigsaw", "ema")}


def test_the_default_run_learns_and_leaves_metrics_and_a_plot(digits_checkpoint):
    assert read_checkpoint(digits_checkpoint)["training"]["test"]["top1"] > 70
    *_, last = csv.DictReader(Path(f"{digits_checkpoint}.metrics.csv").read_text().splitlines())
    assert float(last["jigsaw_loss_chance"]) == pytest.approx(math.log(16))
    assert float(last["val_jigsaw_accuracy"]) > 2 * float(last["jigsaw_accuracy_chance"])
    assert Path(f"{digits_checkpoint}.curves.png").read_bytes().startswith(b"\x89PNG")


def test_two_ranks_and_micro_batches_take_the_step_of_one_whole_batch(command, launch):
    line = f"train {BUSY} --set steps=2 --out"
    process = launch(f"{line} ranks.pt --micro-batch 4", ranks=2)
    assert command(f"{line} whole.pt")[0] == 0
    assert command(f"{line} shorter.pt --set steps=1")[0] == 0
    finish(process)

    def settled(path):  # the keys' bias has no true gradient, and Adam magnifies its rounding
        return {
            k: v
            for k, v in (read_checkpoint(path)["model"] | read_checkpoint(path)["jigsaw"]).items()
            if "qkv.bias" not in k
        }

    torch.testing.assert_close(settled("ranks.pt"), settled("whole.pt"), atol=2e-5, rtol=0)
    assert (
        settled("shorter.pt")["head.weight"] - settled("whole.pt")["head.weight"]
    ).abs().max() > 5e-4
    assert read_checkpoint("ranks.pt")["training"]["history"][0] == pytest.approx(
        read_checkpoint("whole.pt")["training"]["history"][0], abs=1e-3
    )


def test_sigterm_and_sigkill_then_the_same_command_end_with_the_same_weights(launch):
    line = f"train {BUSY} --set drop_path=0.2 --set steps=240 --set validate_every=40 --out"
    unbroken = launch(f"{line} unbroken.pt")
    for number, after in ((signal.SIGTERM, "step 40:"), (signal.SIGKILL, "step 120:")):
        process = launch(f"{line} broken.pt --workers {int(number == signal.SIGTERM)}")
        assert any(after in text for text in process.stdout)
        time.sleep(0.15)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
        assert process.returncode != 0 and "resume" in read_checkpoint("broken.pt")["training"]
    assert "Going on from step" in finish(launch(f"{line} broken.pt"))
    finish(unbroken)
    torch.testing.assert_close(weights("broken.pt"), weights("unbroken.pt"), rtol=0, atol=0)
    assert Path("broken.pt.metrics.csv").read_text() == Path("unbroken.pt.metrics.csv").read_text()


def test_another_run_never_overwrites_a_checkpoint_and_the_same_one_is_not_redone():
    robustvit.train(steps=2, **TINY)
    written = Path("ckpt.pt").stat().st_mtime_ns
    for change in ({"jigsaw": True}, {"seed": 1}, {"steps": 3}):
        with pytest.raises(
            RobustvitError, match=f"other {next(iter(change))}; choose another out="
        ):
            robustvit.train(**{"steps": 2} | TINY | change)
    robustvit.train(steps=2, **TINY)
    assert Path("ckpt.pt").stat().st_mtime_ns == written


@pytest.mark.parametrize(("tie_images", "kept"), [(0, 1), (2, 2)])
def test_a_later_model_is_kept_within_tie_images_of_the_best_one(monkeypatch, tie_images, kept):
    right = iter([100, 98, 97])  # the last is near the one before, but not near the best

    def tune(self, measures):
        return measures | {"top1": torch.tensor(100 * next(right) / 144)}

    monkeypatch.setattr(Supervised, "tune", tune)
    run = robustvit.train(steps=3, validate_every=1, tie_images=tie_images, **TINY)
    assert run.training["best"]["step"] == kept


def test_the_small_image_recipe_learns_and_gives_a_plain_timm_vit():
    small = {"grid": 4, "embed_dim": 32, "depth": 2, "flip": False, "batch_size": 64}
    run = robustvit.train(recipe="small-images", jigsaw=True, epochs=8, **small)
    assert run.training["test"]["top1"] > 85
    vit = VisionTransformer(**run.architecture.options).eval()
    vit.load_state_dict(run.model)
    x = torch.rand(3, 1, 8, 8)
    torch.testing.assert_close(robustvit.load("ckpt.pt")(x), vit((x - 0.5) / 0.25))
    (view,) = robustvit.inspect_attention("ckpt.pt", limit=2, heads="apart")
    assert view.maps.sum((2, 3)) == pytest.approx(1, abs=1e-5)  # there is no class token to pay
    assert robustvit.inspect_puzzle("ckpt.pt", limit=20)
