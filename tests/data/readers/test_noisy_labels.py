import shutil

import pytest
from toys import picture

from robustvit import RobustvitError
from robustvit.data.source import DataSource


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
