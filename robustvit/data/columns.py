"""Which columns of a table hold its labels and its splits. One rule serves CSV and Parquet."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from robustvit.data.image_set import ImageSet
from robustvit.data.splits import SPLIT_OF
from robustvit.errors import RobustvitError, some_of
from robustvit.facts import Fact, Origin

# Titles of a label column, best first. Among the vaguer ones, two that disagree need a choice.
CLEAR_TITLES = (
    *("truelabel", "trueclass", "groundtruth", "gt", "gtlabel"),
    *("labelfrom0", "cleanpredictionfrom0", "label", "labels", "finelabel"),
)
LABEL_TITLES = (
    *CLEAR_TITLES,
    *("class", "synset", "wnid", "classname", "category", "classid", "classindex", "labelid"),
    *("target", "predictionstring", "cleanprediction"),
)
NAME_TITLES = ("image", "imageid", "img", "file", "filename", "path", "id")
SPLIT_TITLES = ("split", "subset", "set", "dataset", "partition", "usage", "phase")
YES, NO = {"1", "true"}, {"0", "false"}
Column = Callable[[int], list[str]]


@dataclass(frozen=True)
class LabelColumns:
    """One column of labels, or a column of 0 and 1 for each class."""

    places: tuple[int, ...]
    titles: tuple[str, ...]
    origin: Origin
    # What the first class is called, if the table's own titles tell.
    base: int | None = None
    yes_or_no: bool = False

    @property
    def is_one_hot(self) -> bool:
        return len(self.places) > 1

    def label(self, cells: Sequence[str]) -> str:
        """Of a row that has these cells in `places`. Empty if it has no label, or several."""
        if self.is_one_hot:
            marked = [t for t, cell in zip(self.titles, cells, strict=True) if _is_yes(cell)]
            return marked[0] if len(marked) == 1 else ""
        is_kaggles = plain(self.titles[0]) == "predictionstring"
        return as_typed(cells[0].partition(" ")[0] if is_kaggles else cells[0])

    def applied_to(self, images: ImageSet, table: str) -> ImageSet:
        """`images` have the labels of these columns, and gain all else that those say."""
        title = self.titles[0]
        if self.is_one_hot:
            order = np.array([self.titles.index(name) for name in images.classes])
            # A last column that marks nothing, as ISIC's UNK, is seldom among a model's outputs.
            classes = self.titles[: order.max() + 1]
            images = replace(images, classes=classes, targets=order[images.targets], numbered=True)
            where = f"the 0/1 columns {some_of(self.titles, 3)}"
        else:
            where = f"column {title or self.places[0] + 1}"
        if plain(title).startswith("cleanprediction"):
            note = f"The labels of {table} are a model's clean predictions, not true ones."
            images = images.noting(note)
        base = 0 if images.numbered else self.base
        images = replace(images, label_base=base, yes_or_no=self.yes_or_no)
        return images.knowing(Fact(f"labels from {where} of {table}", self.origin))


def titled_column(
    titles: Sequence[str], column: Column, wanted: str | None, table: object
) -> LabelColumns | None:
    """The column that is `wanted`, or else the one whose title best says that it holds labels.

    `titles` is empty where a column cannot hold labels, and `column(place)` reads one.
    """
    keys = [plain(title) for title in titles]
    if not (known := [key for key in ([plain(wanted)] if wanted else LABEL_TITLES) if key in keys]):
        return None
    best, at = known[0], keys.index(known[0])
    if keys.count(best) > 1:
        raise RobustvitError(f"{table}: two columns are called {best}")
    if best not in CLEAR_TITLES and not _agree([column(keys.index(key)) for key in known]):
        raise RobustvitError(
            f"{table}: the columns {some_of(known)} disagree; choose with --label-column"
        )
    base = 0 if best.endswith("from0") else None
    is_flag = best not in LABEL_TITLES and _is_binary(column(at))
    yes_or_no = is_flag and len(_binary_places(titles, column)) > 2
    return LabelColumns((at,), (titles[at],), "stated" if wanted else "read", base, yes_or_no)


def one_hot_columns(titles: Sequence[str], column: Column) -> LabelColumns | None:
    """A column of 0 and 1 for each class, under a title of its own."""
    places = _binary_places(titles, column)
    names = tuple(titles[at] for at in places)
    if len(places) < 2 or len(set(names)) < len(names) or _is_binary(names):
        return None
    marks = np.sum([[_is_yes(cell) for cell in column(at)] for at in places], axis=0)
    # The reader names the few rows that break the rule.
    return LabelColumns(tuple(places), names, "read") if (marks == 1).mean() > 0.9 else None


def split_column(titles: Sequence[str]) -> int | None:
    return next((at for at, title in enumerate(titles) if plain(title) in SPLIT_TITLES), None)


def divided(images: ImageSet, typed: Sequence[str], table: object) -> dict[str, ImageSet]:
    """The images by what a column of splits says of each. Empty if it names no split at all."""
    rows = defaultdict(list)
    for at, text in enumerate(typed):
        rows[SPLIT_OF.get(text.lower())].append(at)
    if None in rows and len(rows) > 1:
        name = images.names[rows[None][0]]
        raise RobustvitError(f"{table}: the split of {name} is not train, val or test")
    return {s: replace(images.subset(at), split=s) for s, at in rows.items() if s is not None}


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


@lru_cache(1 << 15)
def as_typed(label: str) -> str:
    """Undo a spreadsheet's 7.0 and numpy's 7.0e+00."""
    label = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"\d+([.,]0{1,2}|(\.\d+)?[eE]\+\d\d?)", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label


def _binary_places(titles: Sequence[str], column: Column) -> list[int]:
    return [at for at, title in enumerate(titles) if title and _is_binary(column(at), title)]


def _is_binary(cells: Sequence[str], title: str = "") -> bool:
    values = set(cells) - {"", title}  # a header may be repeated
    return bool(values) and set(map(_flag, values)) <= YES | NO


def _flag(cell: str) -> str:
    return as_typed(cell).lower()


def _is_yes(cell: str) -> bool:
    return _flag(cell) in YES


def _agree(columns: list[list[str]]) -> bool:
    """They group the images alike, as a class's number and its name do."""
    values = [[cell.casefold() for cell in column] for column in columns]
    return {len(set(column)) for column in values} == {len(set(zip(*values, strict=True)))}
