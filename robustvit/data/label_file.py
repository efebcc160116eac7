"""Read a table of labels. The images that are really there show where its data lies."""

import csv
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from io import StringIO
from itertools import islice
from pathlib import Path

from robustvit.errors import RobustvitError, some_of, suggestion
from robustvit.files import read_text

log = logging.getLogger(__name__)
MOST_BYTES = 256 * 1024 * 1024
# Headers of a label column, best first. Among the vaguer ones, two that disagree need a choice.
CLEAR_HEADERS = (
    *("truelabel", "trueclass", "groundtruth", "gt", "gtlabel"),
    *("labelfrom0", "cleanpredictionfrom0", "label", "labels"),
)
LABEL_HEADERS = (
    *CLEAR_HEADERS,
    *("class", "synset", "wnid", "classname", "category", "classid", "classindex", "labelid"),
    *("target", "predictionstring", "cleanprediction"),
)
NAME_HEADERS = ("image", "imageid", "img", "file", "filename", "path", "id")
SPLIT_HEADERS = ("split", "subset", "set", "dataset", "partition", "usage", "phase")
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Labels:
    labels: dict[str, str]
    base: int | None
    notes: tuple[str, ...]
    # What a column of splits says of each image, if there is one.
    splits: dict[str, str]


class ImageIndex:
    """Finds an image by any ending of its path, with or without its suffix, in any case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact, self.example = set(names), names[0]
        self._endings: dict[str, list[str]] = defaultdict(list)
        self._whole: dict[str, list[str]] = defaultdict(list)
        # A spreadsheet drops the leading zeros of a name such as 000123.
        self._numbers: dict[str, list[str]] = defaultdict(list)
        for name in names:
            parts = self._parts(name)
            self._whole["/".join(parts)].append(name)
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                self._endings[ending].append(name)
                self._endings[ending.rpartition(".")[0]].append(name)
            if (stem := parts[-1].rpartition(".")[0]).isdecimal():
                self._numbers[stem.lstrip("0")].append(name)

    @staticmethod
    def _parts(path: str) -> list[str]:
        return re.split(r"[/\\]+", unicodedata.normalize("NFKC", path).casefold())

    def find(self, cell: str) -> list[str]:
        if cell in self._exact:
            return [cell]
        parts = self._parts(cell)
        longer = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return (
            self._endings.get("/".join(parts))
            or (self._numbers.get(cell.lstrip("0"), []) if cell.isdecimal() else [])
            or next((self._whole[path] for path in longer if path in self._whole), [])
        )


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xls", ".ods")


def read_labels(path: Path, names: Sequence[str], column: str | None = None) -> Labels:
    if is_workbook(path):
        raise RobustvitError(f"{path} is a workbook; save its labels as CSV UTF-8")
    text, images = read_text(path, MOST_BYTES), ImageIndex(names)
    delimiter, name_at = _layout(path, text, images)
    rows = [row for row in _rows(path, text, delimiter) if any(row[1])]
    first = next(i for i, (_, cells) in enumerate(rows) if images.find(_cell(cells, name_at)))
    header_at, label_at = _label_column(path, rows, first, name_at, column)
    header = [_plain(cell) for cell in rows[header_at][1]] if header_at >= 0 else []
    title = _cell(header, label_at)

    split_at = next((at for at, name in enumerate(header) if name in SPLIT_HEADERS), None)
    if len(header) > 2:
        _announce(path, rows[header_at][1][label_at])

    labels: dict[str, str] = {}
    splits: dict[str, str] = {}
    absent, has_open_quote = [], text.count('"') % 2
    for line, cells in rows[header_at + 1 :]:
        name, label = _cell(cells, name_at), _cell(cells, label_at)
        if delimiter == " " and not header:
            label = " ".join(filter(None, cells[label_at:])) if label_at > name_at else label
        if has_open_quote and any("\n" in cell for cell in cells):
            raise RobustvitError(f"{path}: a quote in the row of {name[:80]} is never closed")
        matches = images.find(name)
        if not matches:
            absent += [name] if name and label and _plain(label) != title else []
            continue
        place = f"{path}, line {line}"
        if len(matches) > 1:
            raise RobustvitError(f"{place}: {name} could be any of {some_of(matches)}")
        if not label:
            raise RobustvitError(f"{place}: {name} has no label")
        if header and any(cells[len(header) :]):
            raise RobustvitError(f"{place}: more cells than the header has; quote the label")
        label = label.split()[0] if title == "predictionstring" else label
        label = _as_typed(label)
        if labels.setdefault(matches[0], label) != label:
            raise RobustvitError(f"{place}: {name} was already labelled {labels[matches[0]]}")
        if split_at is not None:
            splits[matches[0]] = _cell(cells, split_at).lower()

    notes = []
    if absent:
        notes.append(
            f"Left out: {len(absent)} rows of {path.name} with no image ({some_of(absent, 3)})."
        )
    if unlabelled := [name for name in names if name not in labels]:
        examples = some_of(unlabelled, 3)
        notes.append(f"Left out: {len(unlabelled)} images not in {path.name} ({examples}).")
    if title.startswith("cleanprediction"):
        notes.append(f"The labels of {path.name} are a model's clean predictions, not true ones.")
    is_nips_2017 = title == "truelabel" and "imageid" in header
    base = 1 if is_nips_2017 else 0 if title.endswith("from0") else None
    return Labels(labels, base, tuple(notes), splits)


@cache
def _announce(path: Path, column: str) -> None:
    log.info("Labels are the column %s of %s.", column, path)


def _as_typed(label: str) -> str:
    """Undo a spreadsheet's 7.0 and numpy's 7.0e+00."""
    label = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"\d+([.,]0{1,2}|(\.\d+)?[eE]\+\d\d?)", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            # A leading apostrophe is how a spreadsheet marks text.
            yield reader.line_num, [re.sub(r"^'(?=[-=+@])", "", cell.strip()) for cell in cells]
    except csv.Error as error:
        raise RobustvitError(f"{path}, line {reader.line_num}: {error}") from error


def _layout(path: Path, text: str, images: ImageIndex) -> tuple[str, int]:
    """The separator and column under which the most distinct images are named."""
    for rows_to_read in (2000, None):
        scores: Counter[tuple[str, int]] = Counter()
        by_full_name: Counter[tuple[str, int]] = Counter()
        for delimiter in filter(text.__contains__, ",;\t| "):
            seen = {
                (at, cell)
                for _, cells in islice(_rows(path, text, delimiter), rows_to_read)
                for at, cell in enumerate(cells)
                if cell and len(cells) > 1 and images.find(cell)
            }
            scores.update((delimiter, at) for at, _ in seen)
            by_full_name.update((delimiter, at) for at, cell in seen if not cell.isdecimal())
        if by_full_name:  # a column of numbers may be row numbers that happen to match 1.png
            return by_full_name.most_common(1)[0][0]
        if scores:
            return _numbered_column(path, text, scores)
    if "\0" in text:
        raise RobustvitError(f"{path} is not UTF-8 text; save it as UTF-8")
    raise RobustvitError(
        f"{path}: no row has both a label and the name of an image, such as {images.example}"
    )


def _numbered_column(path: Path, text: str, scores: Counter[tuple[str, int]]) -> tuple[str, int]:
    """Images called 1.png, 2.png … are matched by row counters and labels too."""
    (delimiter, _), most = scores.most_common(1)[0]
    counts = {at: count for (used, at), count in scores.items() if used == delimiter}
    for _, cells in islice(_rows(path, text, delimiter), 20):
        titles = [_plain(cell) for cell in cells]
        if named := [
            titles.index(t) for t in NAME_HEADERS if t in titles and titles.index(t) in counts
        ]:
            return delimiter, named[0]
    rivals = [at for at, count in counts.items() if count >= 0.8 * most]
    if len(rivals) > 1:
        raise RobustvitError(f"{path}: two columns could name the images; head one of them image")
    return delimiter, rivals[0]


def _label_column(
    path: Path, rows: list[Row], first: int, name_at: int, wanted: str | None
) -> tuple[int, int]:
    """The header's row (-1 for none) and the labels' column."""
    for header_at in reversed(range(first)):
        cells = rows[header_at][1]
        titles = [_plain(cell) if at != name_at else "" for at, cell in enumerate(cells)]
        known = [t for t in ([_plain(wanted)] if wanted else LABEL_HEADERS) if t in titles]
        if known and _cell(cells, name_at):
            if titles.count(known[0]) > 1:
                raise RobustvitError(f"{path}: two columns are called {known[0]}")
            if known[0] not in CLEAR_HEADERS and not _agree(rows[first:], map(titles.index, known)):
                raise RobustvitError(
                    f"{path}: the columns {some_of(known)} disagree; choose with --label-column"
                )
            return header_at, titles.index(known[0])
    above = [cell for cell in rows[first - 1][1] if cell] if first else []
    if wanted:
        hint = suggestion(wanted, above) if above else "it has no header"
        raise RobustvitError(f"{path} has no column {wanted}; {hint}")
    others = [at for at, cell in enumerate(rows[first][1]) if cell and at != name_at]
    if len(others) != 1:
        choices = f" ({some_of(above, 12)})" if above else " under a header"
        raise RobustvitError(f"{path}: name the column of labels{choices} with --label-column")
    # A first row that names no image and is no longer than the rest is a header of other words.
    return (0 if first == 1 and not Path(_cell(rows[0][1], name_at)).suffix else -1), others[0]


def _agree(rows: list[Row], columns: Iterable[int]) -> bool:
    """They group the images alike, as a class's number and its name do."""
    values = [[_cell(cells, at).casefold() for _, cells in rows] for at in columns]
    return {len(set(column)) for column in values} == {len(set(zip(*values, strict=True)))}


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())
