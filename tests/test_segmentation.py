"""Segmenter's data, windows, figures and training."""

import csv
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import ended
from sklearn.metrics import accuracy_score, jaccard_score
from toys import seeded

import robustvit
from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.loading import load_checkpoint
from robustvit.segmentation import windows
from robustvit.segmentation.annotated import IGNORED, open_annotated
from robustvit.segmentation.crops import Crops
from robustvit.segmentation.metrics import mean_iou, pixel_counts
from robustvit.training.optimization import Schedule
from robustvit.training.trainer import Trainer

# The first is that of unlabelled pixels.
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)
QUICK = {"input_size": 16, "batch_size": 4, "learning_rate": 0.03, "device": "cpu"}


def write_scenes(root, counts):
    """Coloured blocks, whose colour is their class, in ADE20K's layout."""
    draws = np.random.default_rng(0)
    for split, count in counts.items():
        for part in ("images", "annotations"):
            (root / part / split).mkdir(parents=True)
        for number in range(count):
            blocks = draws.choice(4, (2, 2 + number % 3), p=[0.1, 0.3, 0.3, 0.3]).astype(np.uint8)
            truth = blocks.repeat(11, 0).repeat(11, 1)
            noise = draws.integers(0, 8, (*truth.shape, 3), dtype=np.uint8)
            name = f"{split}/ADE_{number}"
            Image.fromarray(COLOURS[truth] ^ noise).save(
                root / f"images/{name}.jpg", quality=95, subsampling=0
            )
            Image.fromarray(truth).save(root / f"annotations/{name}.png")
    (root / "classes.txt").write_text("red\n=green\nblue\n")
    return root


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    top = tmp_path_factory.mktemp("scenes")
    write_scenes(top / "ADEChallengeData2016", {"training": 30, "validation": 12})
    return top


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    options = {"img_size": 8, "patch_size": 2, "embed_dim": 32, "depth": 1, "num_heads": 2}
    architecture = Architecture("small-vit", options | {"num_classes": 2})
    shape = Preprocessing((8, 8), mean=(0.5,), std=(0.25,))
    path = tmp_path_factory.mktemp("encoder") / "vit.pt"
    Checkpoint(architecture.build().state_dict(), architecture, ("a", "b"), shape).save(path)
    return path


@pytest.fixture(scope="module")
def trained(scenes, encoder):
    paths = [encoder.with_name(name) for name in ("short.pt", "long.pt")]
    for path, steps in zip(paths, (1, 120), strict=True):
        robustvit.train_segmenter(
            scenes, init=encoder, out=path, steps=steps, validate_every=60, **QUICK
        )
    return paths


def test_the_table_equals_scikit_learns_on_the_saved_predictions(command, scenes, trained):
    status, out, _ = command(
        "segment eval --save-predictions --show 2 --out out --target",
        trained[0],
        "--target",
        trained[1],
    )
    assert status == 0 and "long.pt − short.pt" in out and Path("out/overlays.png").exists()
    rows = list(csv.DictReader(Path("out/segmentation.csv").read_text().splitlines()))
    files = sorted(scenes.glob("*/annotations/validation/*"))
    truth = np.concatenate([np.ravel(Image.open(path)) for path in files])
    assert (truth == 0).any()
    for row in rows:
        (folder,) = Path("out/predictions").glob(f"{row['target']}-*")
        predicted = np.concatenate([np.ravel(Image.open(folder / p.name)) for p in files])
        counted = truth[truth > 0], predicted[truth > 0]
        assert float(row["pixel_accuracy"]) == pytest.approx(100 * accuracy_score(*counted))
        assert float(row["mean_iou"]) == pytest.approx(
            100 * jaccard_score(*counted, average="macro")
        )
    assert float(rows[0]["pixel_accuracy"]) < 70 < 85 < float(rows[1]["pixel_accuracy_ci_low"])
    assert torch.load(trained[1])["training"]["test"]["mean_iou"] == pytest.approx(
        float(rows[1]["mean_iou"])
    )
    assert "'=green" in Path("out/classes.csv").read_text()


def test_sliding_windows_equal_one_pass_when_the_image_fits(trained):
    model = load_checkpoint(trained[1], {})[1].restored(trained[1], ema=False).eval()
    pixels = torch.randint(256, (16, 16, 3), generator=seeded(0), dtype=torch.uint8)
    x = pixels.permute(2, 0, 1) / 255
    for stride in (16, 5):
        assert torch.equal(windows.sliding_logits(model, x, 16, stride), model(x[None])[0])
    predicted = windows.predict(model, Image.fromarray(pixels.numpy()))
    assert np.array_equal(predicted, model(x[None])[0].argmax(0))


def test_windows_cover_every_pixel_and_average_where_they_overlap():
    x = torch.rand(3, 11, 23, generator=seeded(0))
    for stride in (8, 3):
        torch.testing.assert_close(windows.sliding_logits(torch.sin, x, 8, stride), x.sin())
    strip = torch.arange(5.0).expand(1, 2, 5)  # windows start at 0, at 2, and flush at 3
    leftmost = windows.sliding_logits(lambda w: w[..., :1].expand_as(w), strip, 2, 2)
    assert leftmost[0, 0].tolist() == [0, 0, 2, 2.5, 3]


def test_resizing_a_few_classes_at_a_time_changes_no_pixel(trained, scenes, monkeypatch):
    model = load_checkpoint(trained[1], {})[1].restored(trained[1], ema=False).eval()
    picture = open_annotated(scenes)["val"].example(1)[0]
    whole = windows.predict(model, picture)
    monkeypatch.setattr(windows, "MAX_VALUES", 1)
    assert len(np.unique(whole)) > 1 and np.array_equal(windows.predict(model, picture), whole)


def test_augmented_pixels_keep_their_labels_and_padding_is_ignored(scenes):
    shape = Preprocessing((32, 32), mean=(0.5,))
    crops = Crops(open_annotated(scenes)["train"], shape, read_recipe("segmenter"), seed=0)
    batches = [crops.batch(step, np.arange(8)) for step in range(4)]
    x, label = (torch.cat([getattr(b, part) for b in batches]) for part in ("x", "label"))
    assert (x.argmax(1) == label)[label != IGNORED].float().mean() > 0.97
    padded = (x == 0.5).all(1)
    assert padded.any() and (label[padded] == IGNORED).all()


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


def test_a_model_that_was_fitted_to_its_test_images_never_passes_for_a_result(tmp_path, encoder):
    data = write_scenes(tmp_path / "d", {"": 3})
    robustvit.train_segmenter(data, init=encoder, overfit=True, steps=1, **QUICK)
    with pytest.raises(RobustvitError, match="trained on all"):
        robustvit.evaluate_segmenters("segmenter.pt")
    assert (
        "no benchmark"
        in robustvit.evaluate_segmenters("segmenter.pt", split="all", show=1).notes[0]
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "ADE_0.jpg has no annotation"),
        (lambda path: Image.new("L", (5, 5)).save(path), "it is 5×5, its image 22×22"),
        (lambda path: Image.new("RGB", (22, 22)).save(path), "RGB pixels, not class numbers"),
        (
            lambda path: Image.new("L", (22, 22), 9).save(path),
            "it has 9, but the classes run from 1 to 3",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "no usable annotation"),
        (
            lambda path: (path.parents[1] / "classes.txt").write_text("a\nb\nc"),
            "has the classes",
        ),
    ],
    ids=range(6),
)
def test_a_bad_annotation_is_named_before_any_work(tmp_path, trained, spoil, cause):
    spoil(write_scenes(tmp_path / "d", {"": 3}) / "annotations/ADE_0.png")
    with pytest.raises(RobustvitError, match=cause):
        robustvit.evaluate_segmenters(trained[0], "d", split="all")


def test_a_class_that_is_neither_labelled_nor_predicted_is_left_out_of_the_mean():
    truth, predicted = np.random.default_rng(0).choice([0, 2, 5], (2, 200))
    truth[:20], predicted[:30] = IGNORED, 4
    expected = jaccard_score(truth[20:], predicted[20:], average="macro")
    assert mean_iou(pixel_counts(predicted, truth, 7)) == pytest.approx(100 * expected)


def test_annotations_that_could_count_from_0_are_asked_about(tmp_path):
    data = write_scenes(tmp_path / "d", {"": 3})
    ade = open_annotated(data)["all"].example(1)[1]
    for path in data.glob("annotations/*.png"):
        Image.fromarray(np.array(Image.open(path)) - 1).save(path)  # 0 wraps round to 255
    with pytest.raises(RobustvitError, match="--label-base"):
        open_annotated(data)
    assert np.array_equal(open_annotated(data, label_base=0)["all"].example(1)[1], ade)


def test_classes_are_listed_under_the_numbers_that_the_annotations_use(tmp_path, trained):
    data = write_scenes(tmp_path / "d", {"": 1})
    (path,) = data.glob("annotations/*.png")
    Image.fromarray(numbers := np.array(Image.open(path)) - 1).save(path)
    robustvit.evaluate_segmenters(trained[1], data, label_base=0, split="all", out="out")
    rows = csv.DictReader(Path("out/classes.csv").read_text().splitlines())
    assert all(int(row["pixels"]) == (numbers == int(row["number"])).sum() for row in rows)


def test_an_exif_rotation_turns_the_annotation_too_or_is_refused(tmp_path):
    data, exif = write_scenes(tmp_path / "d", {"": 3}), Image.Exif()
    path, upright = data / "images/ADE_1.jpg", open_annotated(data)["all"].example(1)[1]
    exif[0x0112] = 6
    Image.open(path).save(path, exif=exif)
    assert np.array_equal(open_annotated(data)["all"].example(1)[1], np.rot90(upright, -1))
    exif[0x0112] = 3
    Image.open(path).save(path, exif=exif)
    with pytest.raises(RobustvitError, match="EXIF"):
        open_annotated(data)["all"].example(1)


def test_segmenters_and_classifiers_are_not_mistaken_for_each_other(
    command, scenes, encoder, trained
):
    for line, cause in [
        (f"attack --suite clean --target {trained[0]}", "segment eval"),
        (f"segment eval --target {encoder}", "is a classifier"),
        (f"train --init {trained[0]}", "holds a segmenter"),
        ("train --recipe segmenter", "segment train"),
        (f"segment train --data {scenes} --recipe finetune", "no segmentation recipe"),
        (f"segment train --data {scenes} --set mixup=0.8", "mixup would have no effect"),
        (f"segment eval --target {trained[0]} --stride 17", "pixels would be missed"),
        ("segment train --data .", "images and annotations"),
    ]:
        status, _, err = command(line)
        assert status == 1 and cause in err


def test_the_real_sample_opens_with_either_published_list_of_names(shared_data, tmp_path):
    (images,) = open_annotated(shared_data / "ade20k-sample").values()
    assert images.classes[:3] == ("wall", "building", "sky") and images.classes[-1] == "flag"
    assert np.unique(images.example(1)[1]).tolist() == [0, 1, 2, 4, 13, 17, IGNORED]
    copied = shutil.copytree(
        shared_data / "ade20k-sample", tmp_path / "d", copy_function=shutil.copyfile
    )
    copied.chmod(0o755)
    table = (copied / "objectInfo150.csv").read_text()
    (copied / "objectInfo150.txt").write_text(table.replace(",", "\t").replace(";", ", "))
    assert open_annotated(copied)["all"].classes == images.classes
