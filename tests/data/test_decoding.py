import numpy as np
import pytest
from PIL import Image
from toys import class_folders, picture

from robustvit import RobustvitError
from robustvit.data.checking import fingerprint
from robustvit.data.decoding import decode
from robustvit.data.source import DataSource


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
    root = class_folders(tmp_path / "d", "a", "b")
    cut = picture(root / "a/cut.jpg", size=(300, 300))
    cut.write_bytes(cut.read_bytes()[:9000])
    with pytest.raises(RobustvitError, match=r"a/cut\.jpg is not a readable image"):
        fingerprint(DataSource(root).open())
    Image.new("1", (9000, 9000)).save(cut, format="PNG")
    with pytest.raises(RobustvitError, match="80,000,000 pixels"):
        fingerprint(DataSource(root).open())
