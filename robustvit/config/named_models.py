"""The models of checkpoints.yaml: ours, and the user's own."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robustvit.config.fields import Number, OneOrMore, WholeNumber
from robustvit.config.parsing import convert, parse
from robustvit.config.preprocessing import PreprocessingChanges
from robustvit.config.yaml_files import read_yaml
from robustvit.errors import RobustvitError
from robustvit.utils.files import bundled, cache_folder

MODELS_FILE = "checkpoints.yaml"
FILE_KEYS = ("arch", "classes", "ema", "weights_key", "peer", "features")


@dataclass(frozen=True)
class ModelEntry:
    timm: str | None = None
    file: str | None = None
    link: str | None = None
    arch: str | None = None
    # The names, or one file that lists them.
    classes: OneOrMore[str] = ()
    ema: bool | None = None
    weights_key: str | None = None
    peer: str | None = None
    features: WholeNumber | None = None
    preprocessing: PreprocessingChanges = field(default_factory=dict)
    top1: Number | None = None
    about: str = ""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.timm, self.file, self.link))) != 1:
            raise ValueError("give one of timm, file and link")
        if self.timm and (given := [key for key in FILE_KEYS if getattr(self, key)]):
            raise ValueError(f"{given[0]} describes a file, and has no effect beside timm")
        if self.top1 is not None and not 1 < self.top1 <= 100:
            raise ValueError("top1 is in percent, such as 79.8")

    @property
    def settings(self) -> dict[str, Any]:
        given = {
            key: getattr(self, key) for key in FILE_KEYS if getattr(self, key) not in (None, ())
        }
        return given | ({"classes": self.classes[0]} if len(self.classes) == 1 else {})


def named_models() -> dict[str, ModelEntry]:
    ours = _read(bundled(MODELS_FILE))
    stated = os.environ.get("ROBUSTVIT_CHECKPOINTS")
    path = Path(stated or MODELS_FILE).expanduser()
    theirs = _read(path) if stated or path.is_file() else {}
    for name, entry in theirs.items():
        if entry == ours.get(name):  # a copy of our file is a natural start
            continue
        if name in ours:
            raise RobustvitError(f"{path}: {name} is one of robustvit's models; use another name")
    return ours | theirs


def _read(path: Path) -> dict[str, ModelEntry]:
    def beside(typed: str) -> str:
        return str(path.parent.resolve() / Path(typed.replace("\\", "/")).expanduser())

    entries = {}
    for name, values in read_yaml(path).items():
        place = f"{path}: {convert(name, str, f'{path}: a name')}"
        entry = parse(ModelEntry, convert(values, dict, place), place)
        entries[name] = replace(
            entry,
            file=entry.file and beside(entry.file),
            peer=entry.peer and beside(entry.peer),
            classes=(beside(*entry.classes),) if len(entry.classes) == 1 else entry.classes,
        )
    return entries


def timm_name(arch: str) -> str:
    """`deit-small` and its like stand for their timm names."""
    entry = named_models().get(arch)
    name = (entry.timm or entry.arch or arch) if entry else arch
    return name.removeprefix("timm:")


def download_place(name: str) -> Path:
    return cache_folder() / "checkpoints" / f"{name}.pth"


def file_of(name: str, entry: ModelEntry) -> Path:
    path = Path(entry.file) if entry.file else download_place(name)
    if path.is_file():
        return path
    if entry.file:
        raise RobustvitError(f"{name} of {MODELS_FILE} is {path}, but there is no such file")
    raise RobustvitError(
        f"{name} is downloaded by hand: open {entry.link} and save the file as {path}"
    )
