from pathlib import Path

import pytest
from timm.data import ImageNetInfo
from toys import labels_of, picture

from robustvit import RobustvitError
from robustvit.data.labels.classes import class_names, imagenet_classes
from robustvit.data.source import DataSource

SYNSETS = imagenet_classes()


def test_tiny_imagenet_is_scored_on_val_by_its_annotations():
    for at in range(3):
        picture(Path(f"tiny/train/{SYNSETS[at]}/images/{at}.JPEG"), at)
        picture(Path(f"tiny/val/images/val_{at}.JPEG"), 10 + at)
        picture(Path(f"tiny/test/images/test_{at}.JPEG"), 20 + at)
    rows = (f"val_{at}.JPEG\t{SYNSETS[2 - at]}\t0\t1\t6\t7\n" for at in range(3))
    Path("tiny/val/val_annotations.txt").write_text("".join(rows))
    assert labels_of(DataSource("tiny")) == {f"val/images/val_{at}.JPEG": 2 - at for at in range(3)}


def test_a_column_goes_by_its_number_and_leading_zeros_make_no_other_class():
    for at in range(2):
        picture(Path(f"d/{at}.ppm"), at)
    Path("t.csv").write_text("0.ppm;8;8;1\n1.ppm;8;8;0\n")
    with pytest.raises(RobustvitError, match="or its number"):
        DataSource("d", labels=Path("t.csv")).open()
    for _ in range(2):  # the spellings are cached
        source = DataSource("d", labels=Path("t.csv"), label_column="4")
        assert labels_of(source, ("00001", "00000")) == {"0.ppm": 0, "1.ppm": 1}


def test_a_list_selects_images_from_class_folders():
    names = [f"{SYNSETS[10 * at]}/ILSVRC2012_val_{at:08d}.JPEG" for at in range(4)]
    for at, name in enumerate(names):
        picture(Path("val", name), at)
    Path("ids.txt").write_text("\n".join(names[1:3]))
    for source in (DataSource("val", labels=Path("ids.txt")), DataSource("ids.txt")):
        assert labels_of(source) == {names[1]: 10, names[2]: 20}
    Path("val", names[1]).unlink()
    with pytest.raises(RobustvitError, match=r"1 images of ids\.txt are not in"):
        DataSource("val", labels=Path("ids.txt")).open()


def test_the_usual_imagenet_class_file_is_accepted_although_it_has_two_cranes():
    words = [text.split(",")[0] for text in ImageNetInfo().label_descriptions()]
    words[134] = words[517] = "crane"
    assert class_names(words) == SYNSETS
    with pytest.raises(RobustvitError, match="repeats maillot, crane"):
        class_names(words[::-1])
