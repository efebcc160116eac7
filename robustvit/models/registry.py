"""The models of checkpoints.yaml."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustvit.errors import RobustvitError
from robustvit.files import bundled, cache_folder
from robustvit.settings import build, convert, read_yaml


@dataclass(frozen=True)
class Entry:
    timm: str | None = None
    arch: str | None = None
    link: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    top1: float | None = None
    about: str = ""

    def __post_init__(self) -> None:
        if (self.timm is None) == (self.link is None):
            raise ValueError("give either timm or link")


def named_models() -> dict[str, Entry]:
    path = bundled("checkpoints.yaml")
    return {
        name: build(Entry, convert(values, dict, f"{path}: {name}"), f"{path}: {name}")
        for name, values in read_yaml(path).items()
    }


def download_place(name: str) -> Path:
    return cache_folder() / "checkpoints" / f"{name}.pth"


def downloaded_file(name: str) -> Path:
    if not download_place(name).is_file():
        raise RobustvitError(
            f"{name} is downloaded by hand: open {named_models()[name].link} "
            f"and save the file as {download_place(name)}"
        )
    return download_place(name)
