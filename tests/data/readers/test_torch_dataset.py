from torch.utils.data import Subset
from torchvision import datasets
from toys import class_folders, labels_of

from robustvit.data.source import DataSource


def test_images_that_are_already_chosen_pass_through_as_the_benchmarks_need(tmp_path):
    chosen = DataSource(class_folders(tmp_path / "d", "a", "b", each=3)).open().sample(2, 0)
    assert DataSource(chosen).open() is chosen


def test_an_imagefolder_of_synsets_gets_imagenets_indices(tmp_path):
    dataset = datasets.ImageFolder(class_folders(tmp_path / "d", "n02123045", "n15075141"))
    assert list(labels_of(DataSource(Subset(dataset, [1, 0]))).values()) == [999, 281]
