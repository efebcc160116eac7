import numpy as np
import pytest
from toys import class_folders, labels_of, picture

from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.data.source import DataSource
from robustvit.data.stream import load_pixels


def test_splits_litter_and_letter_case(tmp_path):
    class_folders(tmp_path / "d/train", "a", "b", each=3)
    class_folders(tmp_path / "d/Val", "a", "b")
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


def test_a_class_with_a_splits_name_is_not_a_split(tmp_path):
    assert DataSource(class_folders(tmp_path / "e", "invalid", "valid")).open().classes == (
        "invalid",
        "valid",
    )
    class_folders(tmp_path / "f", "train/a", "train/b", "unlabelled")
    assert DataSource(tmp_path / "f").open("train").classes == ("a", "b")
    assert DataSource(class_folders(tmp_path / "d", "car", "train")).open().classes == (
        "car",
        "train",
    )


def test_splits_under_other_names_are_never_taken_for_classes(tmp_path):
    class_folders(
        tmp_path / "d", "training_set/cat", "training_set/dog", "test_set/cat", "test_set/dog"
    )
    assert list(DataSource(tmp_path / "d").open().names) == [
        "test_set/cat/0.png",
        "test_set/dog/0.png",
    ]
    class_folders(tmp_path / "e", "day/cat", "day/dog", "night/cat", "night/dog")
    with pytest.raises(RobustvitError, match="either level could be the classes"):
        DataSource(tmp_path / "e").open()
    class_folders(tmp_path / "f", "val/cat", "dev/cat")
    with pytest.raises(RobustvitError, match="could each be the val split"):
        DataSource(tmp_path / "f").open()
    assert (
        len(DataSource(class_folders(tmp_path / "g", "bullet_train", "test_tube")).open().classes)
        == 2
    )


def test_the_training_table_never_labels_test_images_of_the_same_names(tmp_path):
    class_folders(tmp_path / "d", "train", "test", each=2)
    table = tmp_path / "d/trainLabels.csv"
    table.write_text("id,label\n0,cat\n1,dog\n")
    assert DataSource(tmp_path / "d").open("train").classes == ("cat", "dog")
    with pytest.raises(RobustvitError, match="no labels for its test split"):
        DataSource(tmp_path / "d").open()
    table.rename(table.with_name("labels.csv"))
    with pytest.raises(RobustvitError, match="could be any of"):
        DataSource(tmp_path / "d").open()


def test_a_stray_file_is_named_and_a_workbook_is_not_passed_over(tmp_path):
    picture(tmp_path / "d/a.png")
    picture(tmp_path / "d/b.jpg_large", format="JPEG")
    (tmp_path / "d/Desktop.ini").touch()
    (note,) = DataSource(tmp_path / "d").open(needs_labels=False).notes
    assert "1 files" in note and "b.jpg_large" in note
    (tmp_path / "d/answers.xlsx").touch()
    with pytest.raises(RobustvitError, match=r"answers\.xlsx is a workbook; save .* as CSV"):
        DataSource(tmp_path / "d").open(needs_labels=False)


def test_imagenet_v2_as_published(tmp_path):
    class_folders(tmp_path / "d/imagenetv2-matched-frequency-format-val", "1", "100", "2", "999")
    assert list(labels_of(DataSource(tmp_path / "d")).values()) == [1, 100, 2, 999]


def test_the_real_sets_open(shared_data):
    nips = labels_of(DataSource(shared_data / "nips2017"))
    assert (len(nips), nips["images/0c7ac4a8c9dfa802.png"]) == (300, 305)
    photographs = DataSource(shared_data / "imagenet-folders").open()
    assert load_pixels(photographs, np.arange(40), Preprocessing()).shape == (40, 3, 224, 224)
    cifar = DataSource(shared_data / "cifar10").open()
    assert np.bincount(cifar.targets).tolist() == [1000] * 10 and cifar.classes[9] == "truck"
