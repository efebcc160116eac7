"""Open what `--data` points at: a name, a path or a Dataset."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from robustvit.data.copies import MAX_IMAGES_HASHED
from robustvit.data.detect import Layout, detect, detect_folder
from robustvit.data.folders import holds_more_images, list_images, unlabelled_files
from robustvit.data.image_set import ImageSet, Splits, Unlabelled
from robustvit.data.labelling import read_folder
from robustvit.data.named import NAMES, open_named
from robustvit.data.parquet import PackedImages, Shard, read_parquet
from robustvit.data.published import find_layout
from robustvit.data.split_lists import listed_splits
from robustvit.data.splits import choose_split, split_fact
from robustvit.data.torch_dataset import open_dataset
from robustvit.errors import RobustvitError, some_of
from robustvit.facts import Fact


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

    def __post_init__(self) -> None:
        if self.label_base not in (None, 0, 1):
            raise RobustvitError("--label-base is 0 or 1")

    def splits(self) -> list[str]:
        """Some of train, val and test, or `all` when the data is not divided."""
        return list(self._openers)

    def has_labels(self, split: str) -> bool:
        with suppress(Unlabelled):
            return self._openers[split]().labelled
        return False

    def open(self, split: str | None = None, needs_labels: bool = True) -> ImageSet:
        """That split; by default the one on which results are reported."""
        if isinstance(self.data, ImageSet):  # as the benchmarks pass one
            return self.data
        splits, notes = self.splits(), []
        has_both = split is None and self.reads_labels and {"test", "val"} <= set(splits)
        if has_both and not self.has_labels("test"):  # as in ImageNet and on Kaggle
            splits.remove("test")
            notes.append(f"The test split of {self.data} has no labels, so val is used.")
        wanted, split = split, choose_split(splits, split, self._title)
        images = self._openers[split]().noting(*notes)
        images = images.knowing(split_fact(split, wanted, len(self.splits())))
        if not images.labelled and (needs_labels or self.label_base is not None):
            part = "" if split == "all" else f" for its {split} split"
            raise Unlabelled(
                f"{self.data} has no labels{part}; give class folders, --labels or --label-column"
            )
        if isinstance(images.reader, PackedImages):
            images.reader.unpack()
        if self.label_base is None:
            return images
        return replace(images, label_base=self.label_base, base_is_stated=True)

    def training_images(self) -> ImageSet | None:
        """Those of a path's train split, if there are few enough to look for their copies."""
        if (layout := self._layout) is None:
            return None
        with suppress(RobustvitError, OSError):  # a fault there must not stop the other splits
            if folder := layout.training_folder():
                if holds_more_images(folder, MAX_IMAGES_HASHED):
                    return None
                return unlabelled_files(folder, list_images(folder, folder)[0])
            files = layout.files.get("train", ())
            if (
                "train" in self._openers
                and sum(Shard.at(path).rows for path in files) <= MAX_IMAGES_HASHED
            ):
                images = self._openers["train"]()
                return images if len(images) <= MAX_IMAGES_HASHED else None
        return None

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

    @property
    def _title(self) -> str:
        return str(self.data) if isinstance(self.data, str | Path) else type(self.data).__name__

    @cached_property
    def _layout(self) -> Layout | None:
        if not isinstance(self.data, str | Path) or self.is_named:
            return None
        root = Path(self.data).expanduser()
        if not root.exists():
            raise RobustvitError(
                f"--data {root}: no such file or folder, nor one of {some_of(NAMES)}"
            )
        return detect(root, bool(self.labels), self.reads_labels)

    @cached_property
    def _openers(self) -> Splits:
        return {split: cache(opener) for split, opener in self._find_openers().items()}

    def _find_openers(self) -> Splits:
        if isinstance(self.data, ImageSet):
            return {"all": lambda: self.data}
        if self.is_named:
            self._refuse(self.labels, self.label_column)
            return {s: partial(open_named, str(self.data), s) for s in ("train", "test")}
        if (layout := self._layout) is None:
            self._refuse(self.labels, self.label_column)
            return {"all": partial(open_dataset, self.data)}
        if layout.kind == "image":
            return {"all": partial(unlabelled_files, layout.root.parent, [layout.root.name])}
        if layout.kind == "published" and (published := find_layout(layout.root)):
            self._refuse(self.label_column)
            fact = Fact(f"{published[0]} as published", "read")
            return {s: partial(_knowing, opener, fact) for s, opener in published[1].items()}
        if layout.kind == "parquet":
            self._refuse(self.labels)
        if (splits := [*layout.files, *layout.folders]) != ["all"]:
            return {split: partial(self._read_split, layout, split) for split in splits}
        # Only reading undivided data shows whether a column or some lists divide it after all.
        openers = self._read(layout, "all")
        if len(openers) > 1 or layout.files:
            return openers
        whole = openers["all"]()
        return listed_splits(whole, layout.folders["all"]) | {"all": lambda: whole}

    def _read_split(self, layout: Layout, split: str) -> ImageSet:
        return self._read(layout, split)[split]()

    def _read(self, layout: Layout, split: str) -> Splits:
        how = (self.label_column, self.reads_labels)
        if layout.files:
            return read_parquet(layout.files[split], layout.root, split, *how)
        table = Path(self.labels) if self.labels else None
        return read_folder(detect_folder(layout, split, table, self.reads_labels), *how)

    def _refuse(self, *options: object) -> None:
        for given in filter(None, options):
            raise RobustvitError(f"{self._title} carries its own labels, so {given} has no use")


def _knowing(opener: Callable[[], ImageSet], fact: Fact) -> ImageSet:
    return opener().knowing(fact)
