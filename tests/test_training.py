"""The loop's promises: the same weights however a run is cut up, and nothing lost."""

import csv
import math
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import top_k_accuracy_score
from torch.utils.data import TensorDataset
from toys import digit_folders, digits, finish, picture

import robustvit
from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.config.yaml_files import shipped_names
from robustvit.data.labels.classes import imagenet_classes
from robustvit.data.source import DataSource
from robustvit.models.jigsaw import JigsawBranch
from robustvit.training.batches import Batches
from robustvit.training.initial_model import initial_model
from robustvit.training.loader import join
from robustvit.training.objectives import make_objective
from robustvit.training.optimization import Schedule, make_optimizer
from robustvit.training.splits import split_for_training

TINY = {"learning_rate": 6e-3, "embed_dim": 32, "depth": 2, "device": "cpu"}
# Everything that draws random numbers, apart from drop path.
BUSY = (
    "--jigsaw --device cpu --batch-size 12 --set embed_dim=16 --set depth=2 --set augment=crop "
    "--set cutmix=1 --set erasing=0.3 --set rand_augment=rand-m9 --set repeats=3 "
    "--set ema_decay=0.9"
)


def saved(path):
    return torch.load(path, weights_only=True)


def weights(path):
    return {key: saved(path)[key] for key in ("model", "jigsaw", "ema")}


def test_the_default_run_learns_and_leaves_metrics_and_a_plot(digits_checkpoint):
    assert saved(digits_checkpoint)["training"]["test"]["top1"] > 70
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
            for k, v in (saved(path)["model"] | saved(path)["jigsaw"]).items()
            if "qkv.bias" not in k
        }

    torch.testing.assert_close(settled("ranks.pt"), settled("whole.pt"), atol=2e-5, rtol=0)
    assert (
        settled("shorter.pt")["head.weight"] - settled("whole.pt")["head.weight"]
    ).abs().max() > 5e-4
    assert saved("ranks.pt")["training"]["history"][0] == pytest.approx(
        saved("whole.pt")["training"]["history"][0], abs=1e-3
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
        assert process.returncode != 0 and "resume" in saved("broken.pt")["training"]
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


def test_the_checkpoint_is_chosen_on_validation_images_that_are_not_test_images(tmp_path):
    digit_folders(tmp_path / "d/train", range(300))
    # Wrong on purpose: training makes validation worse, so the best step is not the last.
    digit_folders(tmp_path / "d/val", range(300, 500), names="1234567890")
    digit_folders(tmp_path / "d/test", range(500, 600))
    run = robustvit.train(
        tmp_path / "d", recipe="digits", steps=100, validate_every=10, **TINY
    ).training
    best = max(reversed(run["history"]), key=lambda row: row["val_top1"])
    assert run["best"]["step"] == best["step"] < 100
    rescored = robustvit.evaluate("ckpt.pt", suite="clean", split="val", allow_chance=True).rows[0]
    assert rescored.accuracy == pytest.approx(best["val_top1"])

    (tmp_path / "d/val").rename(tmp_path / "elsewhere")
    parts = split_for_training(DataSource(tmp_path / "d"))
    assert [len(p) for p in (parts.train, parts.validation, parts.test)] == [270, 30, 100]
    assert not set(parts.train.names) & set(parts.validation.names)


def test_a_fitting_recipe_is_chosen_and_named(command, tmp_path):
    digit_folders(tmp_path / "d", range(60))
    assert "Recipe small-images" in command("train --data d --epochs 1")[2]
    assert "trains on scikit-learn's" in command("train --set steps=1 --out b.pt")[2]
    assert command("train --set steps=1 --out c.pt --tensorboard board")[0] == 0
    assert list(Path("board").glob("events*"))


def test_every_recipe_reads_and_a_users_own_builds_on_one():
    assert all(read_recipe(name).description for name in shipped_names("recipes"))
    Path("mine.yaml").write_text("base: clothing1m\nepochs: 3\nlearning_rate: 1e-4")
    mine = read_recipe("mine.yaml", {"eta": 0.7})
    assert (mine.optimization.steps, mine.optimization.epochs) == (None, 3)
    assert (mine.optimization.learning_rate, mine.loss.eta, mine.loss.mask_ratio) == (
        1e-4,
        0.7,
        0.1,
    )


def optimizer_for(name):
    recipe = read_recipe(
        name, {"arch": "small-vit", "embed_dim": 12, "depth": 1, "pretrained": False}
    )
    objective = make_objective(initial_model(recipe, ("a", "b"), (3, 8, 8), ()), recipe)
    return (
        make_optimizer(objective, recipe.optimization, recipe.optimization.batch_size),
        recipe.optimization,
        objective,
    )


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        # With 10 steps an epoch. DeiT's schedule lags one epoch.
        (
            "imagenet-small",
            {0: 1e-6, 19: 1e-6, 20: 1e-6 + (1e-3 - 1e-6) / 5, 1510: (1e-3 + 1e-5) / 2},
        ),
        ("noisy-labels", {0: 0, 10_000: 5e-4, 200_000: (1e-3 + 1e-6) / 2, 399_999: 1e-6}),
        ("swin", {0: 8e-8, 150: (8e-5 + 8e-7) / 2}),
    ],
)
def test_schedules_give_the_published_rates(name, rates):
    optimizer, recipe, _ = optimizer_for(name)
    schedule = Schedule(
        optimizer,
        recipe,
        recipe.batch_size,
        recipe.steps or 10 * recipe.epochs,
        10,
    )
    for step, rate in rates.items():
        schedule.set(step)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, rel=1e-4)


def test_imagenet_spares_small_weights_from_decay_and_noisy_labels_freezes_positions():
    optimizer, _, objective = optimizer_for("imagenet-small")
    decay = {
        id(w): group["weight_decay"] for group in optimizer.param_groups for w in group["params"]
    }
    vit = objective.nets[0]
    assert [
        decay[id(w)] for w in (vit.pos_embed, vit.cls_token, vit.norm.weight, vit.head.weight)
    ] == [0, 0, 0, 0.05]
    optimizer, _, objective = optimizer_for("noisy-labels")
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.05]
    positions = objective.nets[0].pos_embed
    assert not positions.requires_grad and not positions[0, 0].any()
    assert torch.allclose(positions[0, 1:].square().sum(1), torch.tensor(6.0))  # sin² + cos² = 1


def test_mixed_pixels_and_mixed_targets_agree():
    shades = TensorDataset(
        torch.arange(40).remainder(2).view(40, 1, 1, 1).expand(40, 1, 8, 8).float(),
        torch.arange(40) % 2,
    )
    images = DataSource(shades).open()
    recipe = read_recipe("digits", {"batch_size": 8, "mixup": 0.8, "cutmix": 1, "smoothing": 0})
    source = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, seed=0)
    mixed = join([source[step, np.array([1, 3])] for step in range(20)])
    assert torch.allclose(mixed.x.mean((1, 2, 3)), mixed.target[:, 1], atol=1e-6)
    assert ((mixed.target[:, 1] > 0.05) & (mixed.target[:, 1] < 0.95)).any()


def test_an_epoch_shows_each_image_once_or_a_third_of_them_three_times():
    images = DataSource(TensorDataset(torch.zeros(24, 1, 8, 8), torch.arange(24))).open()
    for repeats in (1, 3):
        recipe = read_recipe("digits", {"batch_size": 6, "repeats": repeats})
        source = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, seed=0)
        shown = join([source[step, np.arange(3)] for step in range(4)]).label.bincount()
        assert shown[shown > 0].tolist() == [repeats] * (24 // repeats)


def test_the_balanced_subset_cuts_every_class_to_the_smallest(tmp_path):
    for split in ("noisy_train", "clean_val", "clean_test"):
        for name, count in (("a", 7), ("b", 3)):
            for n in range(count):
                picture(tmp_path / "d" / split / name / f"{n}.png")
    assert (
        split_for_training(DataSource(tmp_path / "d")).balanced().train.targets.tolist()
        == [0] * 3 + [1] * 3
    )


def test_fine_tuning_keeps_the_backbone_and_known_classes_and_resizes_positions(digits_checkpoint):
    donor = saved(digits_checkpoint)["model"]
    recipe = read_recipe("digits", {"input_size": 12})
    vit = initial_model(recipe, ("7", "new", "3"), (1, 8, 8), [digits_checkpoint]).model.network
    assert torch.equal(vit.blocks[1].mlp.fc1.weight, donor["blocks.1.mlp.fc1.weight"])
    assert torch.equal(vit.head.weight[[0, 2]], donor["head.weight"][[7, 3]])
    assert vit.pos_embed.shape[1] == 1 + 36


def test_swins_22k_head_gives_up_the_rows_of_imagenets_classes(monkeypatch):
    create = timm.create_model

    def numbered(name, pretrained=False, **options):
        network = create(name, **options, depths=(1, 1, 1, 1))
        network.head.fc.bias.data = torch.arange(float(network.num_classes)) * pretrained
        return network

    monkeypatch.setattr(timm, "create_model", numbered)
    rows = initial_model(
        read_recipe("swin", {"input_size": 96}), imagenet_classes(), (3, 224, 224), ()
    ).model.network.head.fc.bias
    assert rows[:5].tolist() == [359, 368, 460, 475, 486]  # how Swin's map22kto1k.txt begins
    assert (rows == 0).nonzero().tolist() == [[850]]  # teddy is not among the 22k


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


def test_a_sweep_ends_in_one_table(command):
    status, out, _ = command("sweep --eta 0.5,1 --mask-ratio 0.25 --set steps=3 --set depth=1")
    rows = list(csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines()))
    assert status == 0 and "From plain" in out
    assert [(row["eta"], row["mask_ratio"]) for row in rows] == [
        ("0", ""),
        ("0.5", "0.25"),
        ("1.0", "0.25"),
    ]
    assert saved("sweep/eta1-mask0.25.pt")["recipe"]["eta"] == 1


def test_eval_gives_scikit_learns_top1_and_top5_on_each_set(command, tmp_path, digits_checkpoint):
    for name, rows in (("a", range(100)), ("b", range(100, 300))):
        digit_folders(tmp_path / name, rows)
    out = command(f"eval --data a --data b --target {digits_checkpoint}")[1]
    x, y = digits()
    logits = robustvit.load(digits_checkpoint)(x).detach()
    for name, rows in (("a", slice(100)), ("b", slice(100, 300))):
        (line,) = (words for words in map(str.split, out.splitlines()) if words[1:2] == [name])
        expected = [f"{100 * top_k_accuracy_score(y[rows], logits[rows], k=k):.1f}" for k in (1, 5)]
        assert [line[3], line[5]] == expected


def test_co_teaching_forgets_the_same_images_however_the_batch_is_cut(digits_checkpoint):
    options = {
        "objective": "co-teaching",
        "init": [digits_checkpoint] * 2,
        "steps": 2,
        "device": "cpu",
    }
    whole, cut = (robustvit.train(micro_batch=n, out=f"{n}.pt", **options) for n in (64, 4))
    assert cut.training["history"][-1] == pytest.approx(whole.training["history"][-1], abs=1e-3)


def test_the_authors_weights_keep_both_heads_once_their_classes_are_named():
    network = timm.create_model("deit_tiny_patch16_224", num_classes=2)
    head = JigsawBranch(network, 0.5).head.state_dict()
    torch.save(
        {"net": network.state_dict() | {f"jigsaw.{k}": v for k, v in head.items()}}, "net.pth"
    )
    arguments = (read_recipe("co-teaching"), ("a", "b"), (3, 224, 224), ["net.pth"] * 2)
    with pytest.raises(RobustvitError, match="--classes"):
        initial_model(*arguments, {"arch": "deit-tiny"})
    start = initial_model(*arguments, {"arch": "deit-tiny", "classes": ["b", "a"]})
    assert torch.equal(start.model.network.nets[1].head.weight, network.head.weight.flip(0))
    assert torch.equal(start.jigsaw_heads[0]["4.weight"], head["4.weight"])


def test_an_unreadable_image_met_during_training_is_named_and_passed_over(tmp_path, caplog):
    images = DataSource(digit_folders(tmp_path / "d", range(20))).open()
    (tmp_path / "d" / images.names[1]).write_bytes(b"broken")
    recipe = read_recipe("digits", {"augment": "crop", "mixup": 0})
    batch = Batches(images, images.classes, Preprocessing((8, 8), 1), recipe, 0)[0, np.arange(20)]
    assert batch.label.bincount().tolist() == [1, 3] + [2] * 8
    assert images.names[1] in caplog.text
