"""What a user says about a model that does not describe itself."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError, some_of
from robustvit.files import read_text
from robustvit.models.registry import OF_A_FILE
from robustvit.settings import check_keys, convert

Description = dict[str, Any]
PREPROCESSING_KEYS = frozenset(Preprocessing.__dataclass_fields__)
KEYS = PREPROCESSING_KEYS | set(OF_A_FILE)
OWN_SETTING = "::"


def describe(values: Mapping[str, Any]) -> Description:
    """The values that were really given, under known keys."""
    check_keys(values, sorted(KEYS), "option")
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in values.items()
        if value is not None and value is not False
    }


def parse_model(typed: Any) -> tuple[str | None, Any, Description]:
    """`ours=w.pth::arch=resnet18::mean=0.5` is a name, a model and settings for it alone."""
    if not isinstance(typed, str) or Path(typed).exists():
        return None, typed, {}
    name, (model, *settings) = None, typed.split(OWN_SETTING)
    if not Path(model).exists() and re.match(r"[^=/]+=.", model):
        name, model = model.split("=", 1)
    values: dict[str, Any] = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        key = {"input-size": "size"}.get(key, key.replace("-", "_"))
        values[key] = text.replace("x", ",").split(",") if key in ("size", "mean", "std") else text
        if key == "ema":
            values[key] = convert(text or "true", Literal["true", "false"], typed) == "true"
    # A plain `describe` drops False, which here overrides a shared --ema.
    return name, model, describe(values) | {key: values[key] for key in values.keys() & {"ema"}}


def class_names(classes: Any) -> tuple[str, ...]:
    if isinstance(classes, str | Path):
        classes = _listed(read_text(Path(classes), 16 << 20))
    names = tuple(map(str, classes))
    if not names:
        raise RobustvitError("--classes names no class")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RobustvitError(f"--classes repeats {some_of(repeated)}")
    return names


def _listed(text: str) -> Iterator[str]:
    for line in filter(None, (line.strip(" \t\xa0,;") for line in text.splitlines())):
        # A spreadsheet quotes a name that has a comma in it.
        yield line[1:-1].replace('""', '"') if re.fullmatch('".+"', line) else line


def refuse_unused(keys: set[str], models: str) -> None:
    if keys:
        names = ("input-size" if key == "size" else key.replace("_", "-") for key in sorted(keys))
        raise RobustvitError(f"{some_of(f'--{n}' for n in names)} would have no effect on {models}")
