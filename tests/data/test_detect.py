"""Layouts and tables as they are published, and the account that is given of each."""

from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from toys import Then, clean, digit_folders, hard_model, held_out_digits, png, right, save

import robustvit
from robustvit import RobustvitError
from robustvit.data.source import DataSource
from robustvit.utils.files import cache_folder

X, Y = held_out_digits(90)
PARTS = {"train": range(30), "val": range(30, 50), "test": range(50, 90)}


def write_parquet(path, rows, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": png(X[row]), "path": None} for row in rows]
    pq.write_table(pa.table({"image": images, **columns}), path)
    return path


def write_csv(path, rows, **columns):
    lines = [
        ["image", *columns],
        *([f"{r}.png", *cells] for r, *cells in zip(rows, *columns.values(), strict=True)),
    ]
    Path(path).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def as_table(kind, rows, **columns):
    if kind == "parquet":
        return write_parquet("d.parquet", rows, **columns)
    for row in rows:
        save(f"d/{row}.png", X[row])
    write_csv("d/labels.csv", rows, **columns)
    return "d"


def test_flat_splits_with_their_tables_beside_them_are_scored_on_test():
    for split, rows in PARTS.items():
        for number, row in enumerate(rows):  # every split has a 0.png
            save(f"d/{split}/{number}.png", X[row])
        write_csv(f"d/{split}.csv", range(len(rows)), label=Y[list(rows)].tolist())
    for split in (None, "test"):
        row = clean(hard_model(), "d", split=split)
        assert (row.n, row.correct) == (40, right(hard_model(), X[50:], Y[50:]))
    assert DataSource("d").open().account == (
        "d: images and a table (read), labels from column label of test.csv (read), "
        "test split (assumed)."
    )
    assert DataSource("d", labels="d/val.csv").open("val").labels[0] == str(int(Y[30]))
    Path("d/test.csv").unlink()
    images = DataSource("d").open()
    assert images.split == "val" and "test split of d has no labels" in images.notes[-1]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_one_rule_finds_the_labels_and_the_splits_of_any_table(kind):
    rows, truth, guess = range(40), Y[:40].tolist(), Y[:40].roll(1).tolist()

    def labels(**columns):
        return sorted(DataSource(as_table(kind, rows, **columns)).open().labels)

    assert labels(target=[0] * 40, true_label=truth) == sorted(map(str, truth))
    assert labels(Label=[float(y) for y in truth]) == labels(digit=truth) == labels(label=truth)
    assert len(labels(label=truth, split=["train"] * 30 + ["Test"] * 10)) == 10
    for column in (
        {"dataset": ["digits"] * 40, "split": ["train"] * 30 + ["test"] * 10},
        {"Usage": ["Training"] * 30 + ["PrivateTest"] * 10},
        {"is_train": [1] * 30 + [0] * 10},
        {"is_valid": [False] * 30 + [True] * 10},
    ):
        assert labels(label=truth, **column) == sorted(map(str, truth[30:]))
    thirds = ["train"] * 20 + ["val"] * 15 + ["test"] * 5
    assert len(labels(label=truth[:35] + [-1] * 5, split=thirds)) == 15
    with pytest.raises(RobustvitError, match="rows without a label"):
        labels(label=[*truth[:39], -1])
    with pytest.raises(RobustvitError, match="'0', '2' is not train, val or test"):
        labels(label=truth, partition=[0] * 30 + [2] * 10)
    with pytest.raises(RobustvitError, match="class, target disagree"):
        labels(**{"class": truth, "target": guess})


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_column_for_each_class_gives_the_one_that_holds_the_1(kind):
    titles = ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "X", "A", "UNK"]
    columns = {title: (at == Y).float().tolist() for at, title in enumerate(titles)}
    data = as_table(kind, range(90), **columns)
    assert clean(hard_model(), data).correct == right(hard_model(), X, Y)
    with pytest.raises(RobustvitError, match="fits two classes"):
        clean(hard_model(), data, label_column="NV")
    is_nv = Then(
        hard_model(), lambda z: torch.stack([z[:, [0, *range(2, 10)]].amax(1), z[:, 1]], 1)
    )
    assert clean(is_nv, data, label_column="NV").correct == right(is_nv, X, (Y == 1).long())
    columns["UNK"][3] = 1.0
    with pytest.raises(RobustvitError, match=r"exactly one class|without a label"):
        DataSource(as_table(kind, range(90), **columns)).open()


def test_cubs_lists_give_the_published_test_split():
    names = [f"{y + 1:03d}.Bird/{row}.png" for row, y in enumerate(Y.tolist())]
    for name, image in zip(names, X, strict=True):
        save(f"CUB/images/{name}", image)
    Path("CUB/parts").mkdir()
    for file, column in {"images": names, "train_test_split": [1] * 50 + [0] * 40}.items():
        Path(f"CUB/{file}.txt").write_text("".join(f"{n} {v}\n" for n, v in enumerate(column, 1)))
    for data in ("CUB", "CUB/images"):
        row = clean(hard_model(), data)
        assert (row.n, row.correct) == (40, right(hard_model(), X[50:], Y[50:]))
    assert clean(hard_model(), "CUB", split="all").n == 90


def test_lists_named_for_their_splits_divide_class_folders(tmp_path):
    digit_folders(tmp_path / "food/images", range(1300, 1390))
    Path("food/meta").mkdir()
    for split, rows in (("train", range(50)), ("test", range(50, 90))):
        Path(f"food/meta/{split}.txt").write_text("".join(f"{Y[r]}/{1300 + r}\r\n" for r in rows))
    assert (len(DataSource("food").open()), len(DataSource("food").open("train"))) == (40, 50)
    Path("food/meta/test2.txt").write_text(f"{Y[0]}/1300\n")
    with pytest.raises(RobustvitError, match="could each list the test split"):
        DataSource("food").open()


@pytest.mark.parametrize(
    "lists",
    [
        {"trainval.txt": range(50), "test.txt": range(50, 90)},
        {"trainlist01.txt": range(50), "testlist01.txt": range(50, 90)},
        {"train.csv": range(50), "test.csv": range(50, 90)},
        {"train.txt": range(50), "test.txt": range(10, 90)},
        {"test.txt": range(50, 90), "test_errors.txt": range(55, 60)},
        {"train.txt": range(50)},
    ],
    ids=lambda lists: "+".join(lists),
)
def test_lists_as_people_name_them_keep_training_images_out(tmp_path, lists):
    digit_folders(tmp_path / "d/images", range(1300, 1390))
    for name, rows in lists.items():
        Path("d", name).write_text("".join(f"{Y[r]}/{1300 + r}.png,{Y[r]}\n" for r in rows))
    assert clean(hard_model(), "d/images").n == 40


def hub_imagenet():
    for split, rows in PARTS.items():
        labels = [-1] * len(rows) if split == "test" else Y[list(rows)].tolist()
        name = {"val": "validation"}.get(split, split)
        write_parquet(f"hub/data/{name}-00000-of-00001.parquet", rows, label=labels)
    return "hub"


def test_the_hubs_imagenet_layout_uses_validation_and_leaves_test_packed():
    row = clean(hard_model(), hub_imagenet())
    assert (row.n, row.correct) == (20, right(hard_model(), X[30:50], Y[30:50]))
    assert len(list(cache_folder().glob("parquet/*.arrow"))) == 1
    checkpoint = robustvit.train("hub", recipe="digits", steps=1)
    assert checkpoint.training["test"]["n"] == 20
    assert len(list(cache_folder().glob("parquet/*.arrow"))) == 2


@pytest.mark.parametrize("kept", [0, 100, -8, -1])
def test_a_truncated_pack_is_built_again(kept):
    data = write_parquet("d.parquet", range(40), label=Y[:40].tolist())
    expected = clean(hard_model(), data).correct
    (pack,) = cache_folder().glob("parquet/*.arrow")
    pack.write_bytes(pack.read_bytes()[:kept])
    assert clean(hard_model(), data).correct == expected


def test_what_is_printed_of_the_crop_is_what_was_done(command, tmp_path):
    digit_folders(tmp_path / "d", range(1300, 1340))
    line = "attack --suite clean --target toys:hard_model --data d --crop-pct 0.5 --out"
    _, out, err = command(line, "whole")
    assert "crop 0.5" not in out + err + Path("whole/report.md").read_text()
    assert "no resize or crop" in err and "No crop was applied" in out
    Image.open(BytesIO(png(X[0]))).resize((16, 16)).save(f"d/{Y[0]}/large.png")
    assert "crop 0.5 except for 40 images" in command(line, "mixed")[2]
