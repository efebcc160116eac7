"""What a user says about a model that does not describe itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError, some_of
from robustvit.files import read_text
from robustvit.settings import check_keys

Description = dict[str, Any]
PREPROCESSING_KEYS = frozenset(Preprocessing.__dataclass_fields__)
KEYS = PREPROCESSING_KEYS | {"arch", "ema", "classes"}
OWN_SETTING = "::"


def describe(values: Mapping[str, Any]) -> Description:
    """The values that were really given, under known keys."""
    check_keys(values, sorted(KEYS), "option")
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in values.items()
        if value is not None and value is not False
    }


def split_own_settings(typed: str) -> tuple[str, Description]:
    """`w.pth::arch=resnet18::mean=0.5` is a model and settings for it alone."""
    model, *settings = typed.split(OWN_SETTING)
    values: dict[str, Any] = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        key = {"input-size": "size"}.get(key, key.replace("-", "_"))
        values[key] = text.replace("x", ",").split(",") if key in ("size", "mean", "std") else text
        if key == "ema":
            values[key] = text.lower() in ("", "true")
    return model, describe(values)


def class_names(classes: Any) -> tuple[str, ...]:
    if isinstance(classes, str | Path):
        classes = filter(None, map(str.strip, read_text(Path(classes), 16 << 20).splitlines()))
    names = tuple(map(str, classes))
    if not names:
        raise RobustvitError("--classes names no class")
    if repeated := {
        name for name in names if len(set(names)) < len(names) and names.count(name) > 1
    }:
        raise RobustvitError(f"--classes repeats {some_of(sorted(repeated))}")
    return names


def refuse_unused(keys: set[str], models: str) -> None:
    if keys:
        options = some_of(f"--{key}".replace("size", "input-size") for key in sorted(keys))
        raise RobustvitError(f"{options} would have no effect on {models}")
