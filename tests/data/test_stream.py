"""Which threads and ranks read the images, and what goes to a GPU."""

import threading
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from toys import CPU, picture

from robustvit import RobustvitError
from robustvit.data import checking
from robustvit.data.sources import Source
from robustvit.data.stream import as_bytes, each_image, uploaded


def photographs(first_size=(128, 128), count=20):
    for at in range(count):
        picture(Path(f"d/{at % 2}/{at:02}.png"), at, (128, 128) if at else first_size)
    return Path("d")


def working_threads(images):
    return set(each_image(images, lambda *_: threading.get_ident(), range(len(images))))


def test_one_small_first_file_does_not_make_decoding_serial():
    assert len(working_threads(Source(photographs(first_size=(4, 4))).open())) > 1


def test_an_unknown_dataset_is_read_in_order_by_one_thread_and_decoded_by_others():
    reads = []

    class Own(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            reads.append((index, threading.get_ident()))
            return Image.new("RGB", (200, 200)), index % 2

    images = Source(Own()).open()
    reads.clear()
    assert len(working_threads(images)) > 1
    assert reads == [(index, threading.get_ident()) for index in range(20)]


@pytest.mark.parametrize(
    ("step", "is_safe"),
    [
        (transforms.CenterCrop(64), True),
        (transforms.RandomCrop(64), False),
        (lambda picture: picture, False),
    ],
)
def test_an_image_folder_is_read_in_threads_only_with_plain_transforms(step, is_safe):
    folder = ImageFolder(photographs(), transforms.Compose([step, transforms.ToTensor()]))
    images = Source(Subset(folder, [19, 0, 3])).open()
    assert (images.thread_safe, images.targets.tolist()) == (is_safe, [1, 0, 0])


def test_pictures_travel_as_bytes_and_other_pixels_as_they_are():
    levels = torch.arange(256.0).view(1, 1, 16, 16) / 255
    assert as_bytes(levels).dtype == torch.uint8
    for pixels in (levels, torch.cat([levels, levels * 0.999])):
        assert torch.equal(uploaded(as_bytes(pixels), CPU), pixels)


def test_ranks_share_the_check_and_all_find_a_file_that_was_damaged_since(monkeypatch):
    decoded, decode = [], checking.decode
    monkeypatch.setattr(checking, "decode", lambda *a, **k: (decoded.append(1), decode(*a, **k)))
    monkeypatch.setattr(checking, "BLOCK", 4)
    images = Source(photographs()).open()
    alone = checking.checked(images).hashes.tolist()
    for rank in (0, 1):
        monkeypatch.setattr(checking, "rank_and_world", lambda rank=rank: (rank, 2))
        assert checking.checked(images).hashes.tolist() == alone
    assert len(decoded) == 2 * 20
    Path("d/1/07.png").write_bytes(b"no picture")
    for _ in range(2):
        with pytest.raises(RobustvitError, match=r"07\.png"):
            checking.checked(images)
