"""Folders, label files, Parquet and pictures, as people really have them."""

import csv
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset
from torchvision import datasets
from toys import picture, repeatable

from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.data.checking import fingerprint
from robustvit.data.decoding import decode
from robustvit.data.labels.classes import imagenet_classes, model_labels, placeholders
from robustvit.data.labels.label_file import read_labels
from robustvit.data.source import DataSource
from robustvit.data.stream import load_pixels
from robustvit.data.transforms import as_floats, to_input
from robustvit.models.architectures import timm_preprocessing


def folders(root, *classes, each=1):
    for name in classes:
        for number in range(each):
            picture(root / name / f"{number}.png", number)
    return root


def labels_of(source, classes=None):
    images = source.open()
    return dict(
        zip(
            images.names,
            model_labels(images, classes or imagenet_classes(), "m").tolist(),
            strict=True,
        )
    )


def test_synsets_numbers_and_english_names_map_to_imagenets_indices(tmp_path):
    for at, (names, expected) in enumerate(
        [
            (["n01440764", "n02123045", "n15075141"], [0, 281, 999]),
            (["0", "1", "10", "2"], [0, 1, 10, 2]),
            (["Golden_Retriever", "tench"], [207, 0]),
        ]
    ):
        assert list(labels_of(DataSource(folders(tmp_path / str(at), *names))).values()) == expected


def test_unknown_and_ambiguous_classes_are_named(tmp_path):
    with pytest.raises(RobustvitError, match=r"does not know.*wombats"):
        labels_of(DataSource(folders(tmp_path / "a", "cat", "wombats")), ("cat", "dog"))
    with pytest.raises(RobustvitError, match="crane could mean"):
        labels_of(DataSource(folders(tmp_path / "b", "crane", "tench")))
    with pytest.raises(RobustvitError, match=r"does not know.*3"):
        labels_of(DataSource(folders(tmp_path / "c", "0", "3")), ("0", "1", "2", "10"))


def test_splits_litter_and_letter_case(tmp_path):
    folders(tmp_path / "d/train", "a", "b", each=3)
    folders(tmp_path / "d/Val", "a", "b")
    picture(tmp_path / "d/Val/b/Ünï.JPEG", format="JPEG")
    picture(tmp_path / "d/test/unlabelled.png")
    for litter in (
        "Val/a/._0.png",
        "Val/a/Thumbs.db",
        "Val/.ipynb_checkpoints/0.png",
        "__MACOSX/x.png",
    ):
        (tmp_path / "d" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "d" / litter).write_text("litter")
    assert labels_of(DataSource(tmp_path / "d"), ("b", "a")) == {
        "Val/a/0.png": 1,
        "Val/b/0.png": 0,
        "Val/b/Ünï.JPEG": 0,
    }
    assert len(DataSource(tmp_path / "d").open("train")) == 6


def test_numbered_folders_of_a_model_without_names_are_never_guessed(tmp_path):
    root, unnamed = folders(tmp_path / "d", *map(str, range(12))), placeholders(12)
    with pytest.raises(RobustvitError, match="10 before 2"):
        labels_of(DataSource(root), unnamed)
    assert labels_of(DataSource(root, label_base=0), unnamed)["10/0.png"] == 10
    dataset = datasets.ImageFolder(root)
    assert list(labels_of(DataSource(dataset), unnamed).values()) == dataset.targets


def test_a_class_with_a_splits_name_is_not_a_split(tmp_path):
    assert DataSource(folders(tmp_path / "e", "invalid", "valid")).open().classes == (
        "invalid",
        "valid",
    )
    folders(tmp_path / "f", "train/a", "train/b", "unlabelled")
    assert DataSource(tmp_path / "f").open("train").classes == ("a", "b")
    assert DataSource(folders(tmp_path / "d", "car", "train")).open().classes == ("car", "train")


def test_a_limit_is_a_seeded_sample_across_the_classes(tmp_path):
    images = DataSource(folders(tmp_path / "d", *"abcd", each=10)).open()
    assert Counter(images.sample(8, 0).targets.tolist()) == dict.fromkeys(range(4), 2)
    assert images.sample(8, 0).names == images.sample(8, 0).names != images.sample(8, 1).names
    assert set(images.sample(8, 0).names) < set(images.sample(12, 0).names)


NAMES = ["images/a1.png", "images/b 2.png", "images/c3.png"]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na1.png,0\nb 2.png,7\nc3.png,2\n",
        "\ufeffLabel;File\r\n0;A1.PNG\r\n\r\n7.0;b 2\r\n;\r\n2;images\\c3.png\r\n",
        "My labels, 2024\n\nid\tname\tclass\n1\ta1.png\t0\n2\tb 2.png\t7\n3\tc3.png\t2\n",
        'sep=,\n"a1.png", "0"\n"b 2.png", "7"\n"/home/me/images/c3.png", "2"\n',
        'a1.png 0\n"b 2.png"   7\nc3.png 2\n',
        "ImageId,PredictionString\na1,0 1 2 3 4\nb 2,7 1 2 3 4 7 5 6 7 8\nc3,2 1 2 3 4\n",
        "Bild,Klasse\na1.png,0\nb 2.png,7\nc3.png,2\na1.png,0\n",
    ],
)
def test_label_files_give_the_same_labels_however_they_were_saved(tmp_path, text):
    (tmp_path / "l.csv").write_text(text, newline="")
    found = read_labels(tmp_path / "l.csv", NAMES)
    assert (found.labels, found.notes) == (dict(zip(NAMES, "072", strict=True)), ())


@repeatable(40)
@given(
    labels=st.lists(
        st.text('abé ,;"|\t', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3
    ),
    delimiter=st.sampled_from(",;\t"),
    order=st.permutations(range(3)),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, labels, delimiter, order):
    with (tmp_path / "l.csv").open("w", newline="") as stream:
        rows = [("image", "label", "score"), *zip(NAMES, labels, "123", strict=True)]
        csv.writer(stream, delimiter=delimiter).writerows([row[at] for at in order] for row in rows)
    assert read_labels(tmp_path / "l.csv", NAMES).labels == dict(zip(NAMES, labels, strict=True))


@repeatable(150)
@given(
    labels=st.lists(st.integers(0, 999), min_size=4, max_size=4),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t "),
    name=st.sampled_from(["{}.jpg", "{}.JPG", "val\\{}.jpg", "C:/data/val/{}.jpg", "{}"]),
    number=st.sampled_from(["{}", "{}.0", "{}.00", '"{}"']),
    above=st.sampled_from(["", "\ufeff", "file~label\n", "\ufeffLabels~\n~\nImage~Class\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "~\r\n", "\r\n~\r\n"]),
)
def test_no_way_of_saving_a_table_changes_a_label(
    tmp_path, labels, order, delimiter, name, number, above, ending
):
    rows = (f"{name.format(f'img_{at}')}~{number.format(labels[at])}{ending}" for at in order)
    (tmp_path / "l.csv").write_text((above + "".join(rows)).replace("~", delimiter), newline="")
    found = read_labels(tmp_path / "l.csv", [f"val/img_{at}.jpg" for at in range(4)])
    assert found.labels == {f"val/img_{at}.jpg": str(labels[at]) for at in range(4)}
    assert not found.notes


def test_names_that_a_spreadsheet_took_for_numbers_still_find_their_images(tmp_path):
    (tmp_path / "l.csv").write_text("id,label\n7,cat\n120,dog\n")
    found = read_labels(tmp_path / "l.csv", ["0007.png", "0120.png"])
    assert found.labels == {"0007.png": "cat", "0120.png": "dog"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_table_in_another_encoding_is_refused_not_misread(tmp_path, encoding):
    (tmp_path / "l.csv").write_text("file,label\na1.png,café\n", encoding)
    with pytest.raises(RobustvitError, match="save it as UTF-8"):
        read_labels(tmp_path / "l.csv", NAMES)


def test_imagenets_flat_validation_folder_as_kaggle_and_caffe_label_it(tmp_path):
    top = tmp_path / "kaggle"
    val = top / "ILSVRC/Data/CLS-LOC/val"
    folders(val.parent / "train", "n01440764", "n01443537")
    picture(val.parent / "test/ILSVRC2012_test_00000001.JPEG", format="JPEG")
    for number in (1, 2):
        picture(val / f"ILSVRC2012_val_0000000{number}.JPEG", format="JPEG")
    (top / "LOC_train_solution.csv").write_text("ImageId,PredictionString\n")
    (top / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\n"
        "ILSVRC2012_val_00000002,n09193705 45 49 499 162 n09193705 2 6 4 3 \n"
        "ILSVRC2012_val_00000001,n01751748 111 108 441 193 \n"
    )
    caffe = tmp_path / "val.txt"
    caffe.write_text("ILSVRC2012_val_00000001.JPEG 65\nILSVRC2012_val_00000002.JPEG 970\n")
    for source in (
        *map(DataSource, (top, val.parent, val)),
        DataSource(val, top / "LOC_val_solution.csv"),
        DataSource(val, caffe, label_base=0),
    ):
        assert list(labels_of(source).values()) == [65, 970]  # the published first two labels


def test_a_column_of_truth_beats_one_of_guesses_and_vague_columns_must_agree(tmp_path):
    def read(text):
        (tmp_path / "l.csv").write_text(text)
        return list(read_labels(tmp_path / "l.csv", NAMES).labels.values())

    assert read("file,class,true_class\na1,1,2\nc3,1,3") == ["2", "3"]
    assert read("file,class_id,class_name\na1,1,cat\nc3,2,dog") == ["cat", "dog"]
    with pytest.raises(RobustvitError, match=r"class, target disagree.*--label-column"):
        read("file,class,target\na1,1,2\nc3,1,3")
    with pytest.raises(RobustvitError, match="never closed"):
        read('file,label\na1,"cat\nc3,dog\n')


def test_a_row_counter_is_not_taken_for_numbered_images(tmp_path):
    names = [f"{number}.png" for number in range(5)]
    rows = "0,4,e\n1,3,d\n2,9,z\n3,1,b\n4,0,a\n"
    for header in ("index,id,label\n", ",id,label\n"):
        (tmp_path / "l.csv").write_text(header + rows)
        found = read_labels(tmp_path / "l.csv", names).labels
        assert found == {"4.png": "e", "3.png": "d", "1.png": "b", "0.png": "a"}
    (tmp_path / "l.csv").write_text("nr,bild,label\n" + rows)
    with pytest.raises(RobustvitError, match="two columns could name"):
        read_labels(tmp_path / "l.csv", names)


def test_a_column_of_splits_divides_the_images(tmp_path):
    for name in "abc":
        picture(tmp_path / f"d/{name}.png")
    (tmp_path / "d/labels.csv").write_text("file,label,split\na,0,train\nb,1,Test\nc,1,train")
    source = DataSource(tmp_path / "d")
    assert [list(source.open(s).names) for s in (None, "train")] == [["b.png"], ["a.png", "c.png"]]
    assert len(source.open("all")) == 3


def test_splits_under_other_names_are_never_taken_for_classes(tmp_path):
    folders(tmp_path / "d", "training_set/cat", "training_set/dog", "test_set/cat", "test_set/dog")
    assert list(DataSource(tmp_path / "d").open().names) == [
        "test_set/cat/0.png",
        "test_set/dog/0.png",
    ]
    folders(tmp_path / "e", "day/cat", "day/dog", "night/cat", "night/dog")
    with pytest.raises(RobustvitError, match="either level could be the classes"):
        DataSource(tmp_path / "e").open()
    folders(tmp_path / "f", "val/cat", "dev/cat")
    with pytest.raises(RobustvitError, match="could each be the val split"):
        DataSource(tmp_path / "f").open()
    assert len(DataSource(folders(tmp_path / "g", "bullet_train", "test_tube")).open().classes) == 2


def test_the_training_table_never_labels_test_images_of_the_same_names(tmp_path):
    folders(tmp_path / "d", "train", "test", each=2)
    table = tmp_path / "d/trainLabels.csv"
    table.write_text("id,label\n0,cat\n1,dog\n")
    assert DataSource(tmp_path / "d").open("train").classes == ("cat", "dog")
    with pytest.raises(RobustvitError, match="no labels for its test split"):
        DataSource(tmp_path / "d").open()
    table.rename(table.with_name("labels.csv"))
    with pytest.raises(RobustvitError, match="could be any of"):
        DataSource(tmp_path / "d").open()


def test_images_that_are_already_chosen_pass_through_as_the_benchmarks_need(tmp_path):
    chosen = DataSource(folders(tmp_path / "d", "a", "b", each=3)).open().sample(2, 0)
    assert DataSource(chosen).open() is chosen


def test_a_stray_file_is_named_and_a_workbook_is_not_passed_over(tmp_path):
    picture(tmp_path / "d/a.png")
    picture(tmp_path / "d/b.jpg_large", format="JPEG")
    (tmp_path / "d/Desktop.ini").touch()
    (note,) = DataSource(tmp_path / "d").open(needs_labels=False).notes
    assert "1 files" in note and "b.jpg_large" in note
    (tmp_path / "d/answers.xlsx").touch()
    with pytest.raises(RobustvitError, match=r"answers\.xlsx is a workbook; save .* as CSV"):
        DataSource(tmp_path / "d").open(needs_labels=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a1.png,0\na1.png,1\n", "line 2: a1.png was already labelled 0"),
        ("f,label\na1.png,\n", "line 2: a1.png has no label"),
        ("f,x,y\na1.png,1,2\n", "--label-column"),
        ("f,label\na1.png,tench, Tinca\n", "more cells than the header"),
        ("z.png,1\n", "no row has both"),
    ],
)
def test_an_ambiguous_label_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(RobustvitError, match=cause):
        read_labels(tmp_path / "l.csv", NAMES)


def test_rows_and_images_that_are_left_out_are_named(tmp_path):
    (tmp_path / "l.csv").write_text("file,label\ngone.png,1\na1.png,0\nc3.png,2\n")
    first, second = read_labels(tmp_path / "l.csv", NAMES).notes
    assert "gone.png" in first and "b 2.png" in second


def test_the_index_base_is_settled_by_evidence_or_asked_for(tmp_path):
    for name in "ab":
        picture(tmp_path / f"d/{name}.png")

    def read(text, **options):
        (tmp_path / "d/labels.csv").write_text(text)
        return list(labels_of(DataSource(tmp_path / "d", **options)).values())

    assert read("a.png,0\nb.png,5") == [0, 5]
    assert read("a.png,1000\nb.png,5") == [999, 4]
    assert read("ImageId,TrueLabel,TargetClass\na,306,1\nb,5,2") == [305, 4]
    assert read("a.png,3\nb.png,5", label_base=1) == [2, 4]
    with pytest.raises(RobustvitError, match="from 0 or from 1"):
        read("a.png,3\nb.png,5")


def write_parquet(path, files, labels, names=None, **columns):
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    table = pa.table({"img": images, "label": labels, **columns})
    if names:
        features = {column: {"names": names} for column in ("label", *columns)}
        table = table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
    path.parent.mkdir(exist_ok=True, parents=True)
    pq.write_table(table, path, row_group_size=2)


def test_parquet_shards_give_their_images_and_named_labels(tmp_path):
    files = [picture(tmp_path / f"{n}.png", n) for n in range(5)]
    write_parquet(
        tmp_path / "hub/data/test-00000-of-00002.parquet", files[:3], [1, 0, 1], ["dog", "cat"]
    )
    write_parquet(
        tmp_path / "hub/data/test-00001-of-00002.parquet", files[3:], [0, 0], ["dog", "cat"]
    )
    write_parquet(
        tmp_path / "hub/data/train-0.parquet", files[:2], [0, 1], ["dog", "cat"], noisy=[1, 1]
    )
    images = DataSource(tmp_path / "hub").open()
    assert [images.read(i) for i in range(5)] == [file.read_bytes() for file in files]
    assert model_labels(images, ("cat", "dog"), "m").tolist() == [0, 1, 0, 1, 1]
    assert model_labels(images, placeholders(2), "m").tolist() == [1, 0, 1, 0, 0]
    assert DataSource(tmp_path / "hub", label_column="noisy").open("train").targets.tolist() == [
        1,
        1,
    ]
    with pytest.raises(RobustvitError, match="did you mean noisy"):
        DataSource(tmp_path / "hub", label_column="noisey").open("train")


def test_named_sets_come_through_torchvision(tmp_path, monkeypatch):
    pixels = np.arange(2 * 32 * 32 * 3, dtype=np.uint8).reshape(2, 32, 32, 3)

    def cifar(root, train, download):
        return SimpleNamespace(data=pixels, targets=[1, train], classes=["a", "b"])

    monkeypatch.setattr(datasets, "CIFAR10", cifar)
    images = DataSource("cifar10").open()
    assert images.targets.tolist() == [1, 0]
    loaded = load_pixels(images, np.arange(2), Preprocessing((32, 32)))
    assert torch.equal(loaded, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)

    for split in ("train", "val"):
        for synset in ("n01440764", "n02102040"):
            picture(tmp_path / f".cache/data/imagenette2/{split}/{synset}/a.JPEG", format="JPEG")
    assert list(labels_of(DataSource("imagenette")).values()) == [0, 217]

    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(datasets, "CIFAR100", offline)
    with pytest.raises(RobustvitError, match=r"cannot download cifar100.*--data"):
        DataSource("cifar100").open()


def test_an_imagefolder_of_synsets_gets_imagenets_indices(tmp_path):
    dataset = datasets.ImageFolder(folders(tmp_path / "d", "n02123045", "n15075141"))
    assert list(labels_of(DataSource(Subset(dataset, [1, 0]))).values()) == [999, 281]


def test_pictures_decode_as_a_viewer_shows_them(tmp_path):
    def seen(image, name, **options):
        image.save(tmp_path / name, **options)
        return np.asarray(decode((tmp_path / name).read_bytes(), name).convert("RGB")).tolist()

    assert seen(Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)), "16.png") == [
        [[v] * 3 for v in (0, 128, 255)]
    ]
    assert seen(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), "alpha.png") == [[[255] * 3]]
    assert seen(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "cmyk.tiff") == [[[255, 0, 0]]]
    assert seen(Image.new("RGB", (1, 1), "blue").convert("P"), "palette.gif") == [[[0, 0, 255]]]
    assert seen(Image.new("RGB", (1, 1), "red"), "a.webp", lossless=True) == [[[255, 0, 0]]]
    assert seen(Image.new("LA", (1, 1), (7, 255)), "grey.png") == [[[7] * 3]]
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    assert seen(Image.fromarray(np.array([[1, 2]], np.uint8)), "turned.png", exif=exif) == [
        [[1] * 3],
        [[2] * 3],
    ]


def test_broken_and_huge_images_are_named_before_any_work(tmp_path):
    root = folders(tmp_path / "d", "a", "b")
    cut = picture(root / "a/cut.jpg", size=(300, 300))
    cut.write_bytes(cut.read_bytes()[:9000])
    with pytest.raises(RobustvitError, match=r"a/cut\.jpg is not a readable image"):
        fingerprint(DataSource(root).open())
    Image.new("1", (9000, 9000)).save(cut, format="PNG")
    with pytest.raises(RobustvitError, match="80,000,000 pixels"):
        fingerprint(DataSource(root).open())


def test_preprocessing_is_timms_but_spares_images_of_the_right_size(tmp_path):
    preprocessing = timm_preprocessing("deit_small_patch16_224.fb_in1k")
    theirs = timm.data.create_transform(
        224, crop_pct=0.9, interpolation="bicubic", mean=[0] * 3, std=[1] * 3
    )
    wide, exact = (picture(tmp_path / f"{w}.png", size=(w, 224)) for w in (333, 224))
    assert torch.equal(
        as_floats(to_input(wide.read_bytes(), "", preprocessing)), theirs(Image.open(wide))
    )
    untouched = torch.tensor(np.asarray(Image.open(exact))).permute(2, 0, 1) / 255
    assert torch.equal(as_floats(to_input(exact.read_bytes(), "", preprocessing)), untouched)


def class_names(images):
    return {n: images.classes[t] for n, t in zip(images.names, images.targets, strict=True)}


def test_animal10n_as_published(tmp_path):
    for name in ("training/0_img1.jpg", "training/9_img22.jpg", "testing/9_img3.jpg"):
        picture(tmp_path / "d/raw_image" / name)
    assert list(class_names(DataSource(tmp_path / "d").open("train")).values()) == ["0", "9"]
    assert class_names(DataSource(tmp_path / "d").open()) == {"raw_image/testing/9_img3.jpg": "9"}


def test_food101n_as_published(tmp_path):
    noisy, clean = tmp_path / "d/Food-101N_release", tmp_path / "d/food-101"
    for path in (
        noisy / "images/pho/a.jpg",
        noisy / "images/tacos/b.jpg",
        clean / "images/pho/1.jpg",
        clean / "images/pho/2.jpg",
    ):
        picture(path)
        (path.parents[2] / "meta").mkdir(exist_ok=True)
    (noisy / "meta/imagelist.tsv").write_text("class_name/key\npho/a.jpg\ntacos/b.jpg\n")
    (clean / "meta/test.txt").write_text("pho/2\n")
    for root in (tmp_path / "d", noisy):
        assert class_names(DataSource(root).open("train")) == {
            "images/pho/a.jpg": "pho",
            "images/tacos/b.jpg": "tacos",
        }
        assert DataSource(root).open().read(0) == (clean / "images/pho/2.jpg").read_bytes()
    shutil.rmtree(clean)
    with pytest.raises(RobustvitError, match="tested on Food-101"):
        DataSource(noisy).open()


@pytest.mark.parametrize("lists", ["", "annotations"])
def test_clothing1m_as_published(tmp_path, lists):
    files = {
        "category_names_eng": "\n".join(f"Kind {n}" for n in range(14)),
        "noisy_label_kv": "images/0/a.jpg 10\nimages/1/b.jpg 2\nimages/2/c.jpg 0",
        "clean_label_kv": "images/2/c.jpg 13\nimages/3/d.jpg 1",
        "noisy_train_key_list": "images/0/a.jpg\nimages/1/b.jpg",
        "clean_val_key_list": "images/3/d.jpg",
        "clean_test_key_list": "images/2/c.jpg",
    }
    (tmp_path / "d" / lists).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "d" / lists / f"{name}.txt").write_text(text)
    found = {
        split: DataSource(tmp_path / "d").open(split).targets.tolist()
        for split in ("train", "val", "test")
    }
    assert found == {"train": [10, 2], "val": [1], "test": [13]}


def test_imagenet_v2_as_published(tmp_path):
    folders(tmp_path / "d/imagenetv2-matched-frequency-format-val", "1", "100", "2", "999")
    assert list(labels_of(DataSource(tmp_path / "d")).values()) == [1, 100, 2, 999]


def test_the_real_sets_open(shared_data):
    nips = labels_of(DataSource(shared_data / "nips2017"))
    assert (len(nips), nips["images/0c7ac4a8c9dfa802.png"]) == (300, 305)
    photographs = DataSource(shared_data / "imagenet-folders").open()
    assert load_pixels(photographs, np.arange(40), Preprocessing()).shape == (40, 3, 224, 224)
    cifar = DataSource(shared_data / "cifar10").open()
    assert np.bincount(cifar.targets).tolist() == [1000] * 10 and cifar.classes[9] == "truck"


def test_a_folder_comes_before_a_named_set_unless_a_checkpoint_meant_the_name(tmp_path):
    record = DataSource("digits").record()
    folders(tmp_path / "digits", "a", "b")
    assert (len(DataSource("digits").open()), len(DataSource(**record).open())) == (2, 359)
