"""Which threads and ranks read the images, and what goes to a GPU."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from toys import picture

from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.data import checking, workers
from robustvit.data.source import DataSource
from robustvit.data.stream import chunks, each_image


def photographs(first_size=(128, 128), count=20):
    for at in range(count):
        picture(Path(f"d/{at % 2}/{at:02}.png"), at, (128, 128) if at else first_size)
    return Path("d")


def working_threads(images):
    return set(each_image(images, lambda *_: threading.get_ident(), range(len(images))))


def test_one_small_first_file_does_not_make_decoding_serial():
    assert len(working_threads(DataSource(photographs(first_size=(4, 4))).open())) > 1


def test_an_unknown_dataset_is_read_in_order_by_one_thread_and_decoded_by_others():
    reads = []

    class Own(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            reads.append((index, threading.get_ident()))
            return Image.new("RGB", (200, 200)), index % 2

    images = DataSource(Own()).open()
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
    images = DataSource(Subset(folder, [19, 0, 3])).open()
    assert (images.thread_safe, images.targets.tolist()) == (is_safe, [1, 0, 0])


def test_pictures_travel_to_a_gpu_as_bytes_and_other_pixels_as_they_are():
    shape, gpu, rows = Preprocessing((128, 128)), torch.device("cuda"), np.arange(20)
    images = DataSource(photographs()).open()
    ((_, levels),) = chunks(images, rows, shape, 20, device=gpu)
    stored = np.stack([Image.open(Path("d", name)) for name in images.names])
    assert np.array_equal(levels.permute(0, 2, 3, 1), stored)
    dim = TensorDataset(levels / 255.5, torch.arange(20) % 2)
    ((_, floats),) = chunks(DataSource(dim).open(), rows, shape, 20, device=gpu)
    assert torch.equal(floats, dim.tensors[0])


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 4)
    monkeypatch.setattr(workers, "MIN_IMAGES_A_WORKER", 2)
    monkeypatch.setattr(workers, "BLOCK", 3)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_processes_give_the_same_chunks_and_pass_over_the_same_file(request):
    images, shape = DataSource(photographs()).open(), Preprocessing((64, 64))
    Path("d/1/13.png").write_bytes(b"no picture")

    def read():
        faults = []
        parts = chunks(images, np.arange(20), shape, 6, faults)
        return [(rows.tolist(), x.tolist()) for rows, x in parts], list(map(str, faults))

    alone = read()
    request.getfixturevalue("many_cores")
    assert len(set(each_image(images, lambda *_: os.getpid(), range(20)))) == 4
    assert read() == alone and alone[1] == ["1/13.png is not a readable image"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_refusal_in_a_worker_arrives_as_its_one_line(many_cores):
    def refuse_late(index, raw):
        if index == 17:
            raise RobustvitError("one line")

    with pytest.raises(RobustvitError, match=r"^one line$"):
        list(each_image(DataSource(photographs()).open(), refuse_late, range(20)))


def test_ranks_share_the_check_and_all_find_a_file_that_was_damaged_since(monkeypatch):
    decoded, decode = [], checking.decode
    monkeypatch.setattr(checking, "decode", lambda *a, **k: (decoded.append(1), decode(*a, **k)))
    monkeypatch.setattr(checking, "BLOCK", 4)
    images = DataSource(photographs()).open()
    alone = checking.checked(images).hashes.tolist()
    for rank in (0, 1):
        monkeypatch.setattr(checking, "rank_and_world", lambda rank=rank: (rank, 2))
        assert checking.checked(images).hashes.tolist() == alone
    assert len(decoded) == 2 * 20
    Path("d/1/07.png").write_bytes(b"no picture")
    for _ in range(2):
        with pytest.raises(RobustvitError, match=r"07\.png"):
            checking.checked(images)
