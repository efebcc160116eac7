"""Images with a class for each pixel, in ADE20K's published layout."""

import csv
import re
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from robustvit.data.checking import checked, content_hash
from robustvit.data.decoding import decode
from robustvit.data.folders import FileReader, list_images, subfolders
from robustvit.data.image_set import ImageSet, Unreadable
from robustvit.data.label_spaces import placeholders
from robustvit.data.split_names import SPLIT_OF
from robustvit.errors import RobustvitError, first_line, some_of
from robustvit.files import read_text
from robustvit.models.description import class_names

IGNORED, ADE_CLASSES = 255, 150
# The short side becomes one window, and every class has a logit for each pixel of the result.
MOST_ASPECT_RATIO = 20


@dataclass(frozen=True)
class AnnotatedImages(ImageSet):
    # Each image's annotation, by the image's name.
    annotations: dict[str, Path] = field(default_factory=dict, repr=False)

    def example(self, index: int) -> tuple[Image.Image, np.ndarray]:
        """The picture, and its pixels' classes from 0, or IGNORED."""
        raw, name = self.read(index), self.names[index]
        assert isinstance(raw, bytes)
        picture, path = decode(raw, name), self.annotations[name]
        if max(picture.size) > MOST_ASPECT_RATIO * min(picture.size):
            raise Unreadable(f"one side of {name} is over {MOST_ASPECT_RATIO} times the other")
        try:
            with Image.open(
                BytesIO(FileReader(path.parent, [path.name])(0)), formats=["PNG"]
            ) as png:
                if png.size != picture.size:
                    raise ValueError(
                        "it is {}×{}, its image {}×{}".format(*png.size, *picture.size)
                    )
                if png.mode not in ("L", "P", "I", "I;16"):
                    raise ValueError(f"it has {png.mode} pixels, not class numbers")
                numbers = np.asarray(png)
            if numbers.max() > len(self.classes):
                raise ValueError(f"it has {numbers.max()}, but 0 to {len(self.classes)} are known")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Unreadable(f"{path} is no usable annotation ({first_line(error)})") from error
        return picture, np.where(numbers == 0, IGNORED, numbers - 1).astype(np.uint8)

    def checked(self, skip_unreadable: bool) -> "AnnotatedImages":
        def examine(index: int) -> int:
            self.example(index)
            return content_hash(self.read(index))

        return checked(self, skip_unreadable, examine)


def open_annotated(data: str | Path) -> dict[str, AnnotatedImages]:
    """By split: train and val, or `all` when the images are not divided."""
    root = Path(data).expanduser()
    if not root.is_dir():
        raise RobustvitError(f"--data {root}: no such folder")
    places = ({f.name.lower(): f for f in subfolders(place)} for place in (root, *subfolders(root)))
    parts = next((found for found in places if found.keys() >= {"images", "annotations"}), None)
    if parts is None:
        raise RobustvitError(f"{root} needs the folders images and annotations, as ADE20K has")
    classes = _classes(parts["images"].parent)
    images, annotations = (_by_split(parts[part]) for part in ("images", "annotations"))
    if not (both := [split for split in images if split in annotations]):
        raise RobustvitError(f"{root} divides its images and its annotations differently")
    # The published test images have no annotations, and are passed over.
    return {
        split: _paired(str(root), images[split], annotations[split], split, classes)
        for split in both
    }


def _by_split(folder: Path) -> dict[str, Path]:
    splits = {SPLIT_OF[f.name.lower()]: f for f in subfolders(folder) if f.name.lower() in SPLIT_OF}
    return splits or {"all": folder}


def _paired(
    source: str, images: Path, annotations: Path, split: str, classes: tuple[str, ...]
) -> AnnotatedImages:
    def stem(name: str) -> str:
        return name.rpartition(".")[0].casefold()

    names, notes = list_images(images, images)
    files = {stem(name): annotations / name for name in list_images(annotations, annotations)[0]}
    if bare := [name for name in names if stem(name) not in files]:
        raise RobustvitError(f"{annotations} has no annotation for {some_of(bare)}")
    if spare := sorted(files.keys() - set(map(stem, names))):
        notes += (f"Left out: {len(spare)} annotations with no image ({some_of(spare, 3)}).",)
    return AnnotatedImages(
        source,
        names,
        classes,
        np.zeros(len(names), dtype=np.int64),
        FileReader(images, names),
        split,
        notes=notes,
        annotations={name: files[stem(name)] for name in names},
    )


def _classes(root: Path) -> tuple[str, ...]:
    files = {path.name.lower(): path for path in root.iterdir()}
    table = files.get("objectinfo150.txt") or files.get("objectinfo150.csv")
    if "classes.txt" in files:
        classes = class_names(files["classes.txt"])
    else:
        classes = _ade_names(table) if table else placeholders(ADE_CLASSES)
    # Scores are normalised over the classes, and of only two that leaves just a sign.
    if not 3 <= len(classes) < IGNORED:
        raise RobustvitError(f"{root} names {len(classes)} classes; Segmenter takes 3 to 254")
    return classes


def _ade_names(path: Path) -> tuple[str, ...]:
    """Each class by the first of its synonyms."""
    lines = read_text(path, 1 << 20).splitlines()
    names: dict[str, str] = {}
    for at, line in enumerate(lines):
        if re.search(r"\bidx\b", line, re.IGNORECASE):
            delimiter = max(",;\t|", key=line.count)
            header, *rows = csv.reader(lines[at:], delimiter=delimiter, skipinitialspace=True)
            for row in rows:
                cells = {t.strip().lower(): c.strip() for t, c in zip(header, row, strict=False)}
                number = re.split("[.,]", cells.get("idx", ""))[0]
                names[number] = re.split("[,;]", cells.get("name", ""))[0]
            break
    found = tuple(names.get(str(number), "") for number in range(1, ADE_CLASSES + 1))
    if not all(found):
        raise RobustvitError(f"{path} has no row with Idx {found.index('') + 1} and a Name")
    return found
