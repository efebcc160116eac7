"""What `attack:` in a suite can name: one of ours, one of torchattacks', or the user's class."""

import inspect
import json
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

from robustvit.attacks import attack_classes
from robustvit.attacks.base import Attack
from robustvit.attacks.foreign import Foreign
from robustvit.errors import RobustvitError, suggestion
from robustvit.imports import code_hash, import_object
from robustvit.settings import PixelDistance, build, check_keys, convert

Maker = Callable[[dict[str, Any], str], Attack]
TORCHATTACKS_QUERIES = ("Square", "SPSA", "OnePixel", "Pixle", "GN")
NUMBER = re.compile(r"[-+.\deE]*\d(/[.\d]+)?")


def attack_maker(name: str, place: str) -> Maker:
    """A function from a cell's values and its place in the file to the attack."""
    if ":" not in name:
        kinds = attack_classes()
        if name.lower() not in kinds:
            raise RobustvitError(f"{place}: unknown attack {name}; {suggestion(name, kinds)}")
        return partial(build, kinds[name.lower()])
    if name.startswith("torchattacks:") and not find_spec("torchattacks"):
        raise RobustvitError(f"{place}: {name} needs `pip install --no-deps torchattacks requests`")
    kind = import_object(name)
    if not isinstance(kind, type):
        raise RobustvitError(f"{place}: {name} is not a class")
    return partial(build, kind) if issubclass(kind, Attack) else partial(_foreign, name, kind)


def _foreign(path: str, kind: type, values: dict[str, Any], place: str) -> Attack:
    parameters = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(values, [*list(parameters)[1:], "eps", "norm", "access"], place)
    if parameters.keys() & {"eps", "epsilon"} and "eps" not in values:
        raise RobustvitError(f"{place}: eps is missing, and without it no bound can be checked")
    is_l2 = "eps" not in values or path.endswith("L2")
    norm = convert(
        values.get("norm", "l2" if is_l2 else "linf"), Literal["linf", "l2"], f"{place}: norm"
    )
    eps = convert(
        values.get("eps"), (PixelDistance if norm == "linf" else float) | None, f"{place}: eps"
    )
    options = {
        key: convert(value, float, f"{place}: {key}")
        if isinstance(value, str) and NUMBER.fullmatch(value)
        else value
        for key, value in values.items()
        if key not in ("eps", "norm", "access")
    }
    if "norm" in parameters:
        options["norm"] = {"linf": "Linf", "l2": "L2"}[norm]
    try:
        text = json.dumps(options, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise RobustvitError(f"{place}: options are numbers, text, or lists of them") from error
    usual = "query" if path.removeprefix("torchattacks:") in TORCHATTACKS_QUERIES else "white-box"
    access = convert(values.get("access", usual), Literal["white-box", "query"], f"{place}: access")
    return Foreign(
        path=path,
        options=text,
        eps=eps,
        norm=norm,
        uses_gradient=access == "white-box",
        code=code_hash(path, [kind]),
    )
