"""Work out what kind of data `--data` points at, and which splits it has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from robustvit.data.decoding import SUFFIXES
from robustvit.data.folders import subfolders, unlabelled_files
from robustvit.data.image_set import ImageSet, Splits, Unlabelled
from robustvit.data.labelling import open_divided, open_folder, open_unlabelled, tables_in
from robustvit.data.named import NAMES, open_named
from robustvit.data.parquet import open_parquet
from robustvit.data.published import find_layout
from robustvit.data.splits import choose_split, parquet_files, split_folders
from robustvit.data.torch_dataset import open_dataset
from robustvit.errors import RobustvitError, some_of

# Marks a folder that `--save-adversarial` wrote.
EXPORT_INDEX = "adversarial.json"


@dataclass(frozen=True)
class Source:
    """A name, a path or a Dataset, with what is needed to read its labels."""

    data: Any
    labels: str | Path | None = None
    label_column: str | None = None
    label_base: int | None = None
    # `data` is a name, even if the working folder happens to hold something called that.
    named: bool | None = None
    # For a task that has no use for labels, a folder is just its images.
    reads_labels: bool = True

    def splits(self) -> Splits:
        """Openers for train, val and test, or for `all` when the data is not divided."""
        return {name: partial(self._open, opener) for name, opener in self._openers.items()}

    def open(self, split: str | None = None, needs_labels: bool = True) -> ImageSet:
        """That split; by default the one on which results are reported."""
        splits = self.splits()
        split = choose_split(splits, split, self.data)
        images = splits[split]()
        if not images.labelled and (needs_labels or self.label_base is not None):
            part = "" if split == "all" else f" for its {split} split"
            raise Unlabelled(
                f"{self.data} has no labels{part}; give class folders, --labels or --label-column"
            )
        return images

    def record(self) -> dict[str, Any] | None:
        """What a checkpoint stores to find this data again, from any working folder."""
        if not isinstance(self.data, str | Path):
            return None
        return {
            "data": self.data if self.is_named else str(Path(self.data).expanduser().resolve()),
            "labels": self.labels and str(Path(self.labels).resolve()),
            "label_column": self.label_column,
            "label_base": self.label_base,
            "named": self.is_named,
        }

    @property
    def is_named(self) -> bool:
        could_be = isinstance(self.data, str) and self.data in NAMES
        return could_be and (bool(self.named) or not Path(self.data).exists())

    def _open(self, opener: Callable[[], ImageSet]) -> ImageSet:
        images = opener()
        if self.label_base is None:
            return images
        return replace(images, label_base=self.label_base, base_is_stated=True)

    @cached_property
    def _openers(self) -> Splits:
        """Kept, because only reading a whole table shows whether it has a column of splits."""
        if isinstance(self.data, ImageSet):  # as the benchmarks pass one
            return {"all": lambda: self.data}
        if not isinstance(self.data, str | Path):
            return {"all": partial(open_dataset, self.data)}
        if self.is_named:
            self._refuse(self.labels, self.label_column)
            return {
                split: partial(open_named, str(self.data), split) for split in ("train", "test")
            }
        root = Path(self.data).expanduser()
        if not root.exists():
            raise RobustvitError(
                f"--data {root}: no such file or folder, nor one of {some_of(NAMES)}"
            )
        if root.is_file() and root.suffix.lower() in SUFFIXES and not self.labels:
            return {"all": partial(unlabelled_files, root.parent, [root.name])}
        if root.is_file() and root.suffix.lower() != ".parquet":
            raise RobustvitError(f"--data {root} is neither a folder nor a Parquet file")
        if by_split := parquet_files(root):
            self._refuse(self.labels)
            return {
                split: partial(open_parquet, files, root, split, self.label_column)
                for split, files in by_split.items()
            }
        if (root / EXPORT_INDEX).exists():
            root = _only_export(root)
        if not self.labels and (published := find_layout(root)):
            self._refuse(self.label_column)
            return published[1]
        labels = Path(self.labels) if self.labels else None
        is_annotated = (root / "annotations").is_dir() and (root / "images").is_dir()
        if is_annotated and not (self.reads_labels and (labels or tables_in(root))):
            root /= "images"  # the annotations are no class, and no photographs
        folders = split_folders(root, labels)
        if not self.reads_labels:
            return {s: partial(open_unlabelled, folder, root, s) for s, folder in folders.items()}
        if "all" in folders and (labels or tables_in(folders["all"])):
            whole, parts = open_divided(folders["all"], root, "all", labels, self.label_column)
            return {
                split: partial(replace, images)
                for split, images in (parts | {"all": whole}).items()
            }
        return {
            split: partial(open_folder, folder, root, split, labels, self.label_column)
            for split, folder in folders.items()
        }

    def _refuse(self, *options: object) -> None:
        for given in filter(None, options):
            raise RobustvitError(f"{self.data} carries its own labels, so {given} has no use")


def _only_export(root: Path) -> Path:
    sets = subfolders(root)
    if len(sets) != 1:
        names = some_of((folder.name for folder in sets), 12)
        raise RobustvitError(
            f"{root} holds one folder for each attack; point --data at one of {names}"
        )
    return sets[0]
