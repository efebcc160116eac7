import pytest
from torchvision import datasets
from toys import class_folders, labels_of, picture

from robustvit import RobustvitError
from robustvit.data.labels.classes import placeholders
from robustvit.data.source import DataSource


def test_synsets_numbers_and_english_names_map_to_imagenets_indices(tmp_path):
    for at, (names, expected) in enumerate(
        [
            (["n01440764", "n02123045", "n15075141"], [0, 281, 999]),
            (["0", "1", "10", "2"], [0, 1, 10, 2]),
            (["Golden_Retriever", "tench"], [207, 0]),
        ]
    ):
        assert (
            list(labels_of(DataSource(class_folders(tmp_path / str(at), *names))).values())
            == expected
        )


def test_unknown_and_ambiguous_classes_are_named(tmp_path):
    with pytest.raises(RobustvitError, match=r"does not know.*wombats"):
        labels_of(DataSource(class_folders(tmp_path / "a", "cat", "wombats")), ("cat", "dog"))
    with pytest.raises(RobustvitError, match="crane could mean"):
        labels_of(DataSource(class_folders(tmp_path / "b", "crane", "tench")))
    with pytest.raises(RobustvitError, match=r"does not know.*3"):
        labels_of(DataSource(class_folders(tmp_path / "c", "0", "3")), ("0", "1", "2", "10"))


def test_numbered_folders_of_a_model_without_names_are_never_guessed(tmp_path):
    root, unnamed = class_folders(tmp_path / "d", *map(str, range(12))), placeholders(12)
    with pytest.raises(RobustvitError, match="10 before 2"):
        labels_of(DataSource(root), unnamed)
    assert labels_of(DataSource(root, label_base=0), unnamed)["10/0.png"] == 10
    dataset = datasets.ImageFolder(root)
    assert list(labels_of(DataSource(dataset), unnamed).values()) == dataset.targets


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
