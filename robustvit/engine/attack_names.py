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
from robustvit.attacks.foreign import Foreign, step_settings
from robustvit.attacks.step_size import step_for
from robustvit.errors import RobustvitError, suggestion
from robustvit.imports import import_object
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
    norm = convert(
        values.get("norm") or _norm_of(kind, "eps" in values, place),
        Literal["linf", "l2"],
        f"{place}: norm",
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
    if eps and (stepping := step_settings(kind, options)) and stepping[0] not in options:
        name, own_step, steps = stepping
        if (step := step_for(eps, steps, own_step)) != own_step:
            options[name] = step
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
    )


def _norm_of(kind: type, has_budget: bool, place: str) -> str:
    """By the class's own attribute or name. Without a budget, only distances are measured."""
    own = getattr(kind, "norm", None)
    named = re.search(r"L[012](?!\d)", kind.__name__)
    norm = str(own if isinstance(own, str | int) else named[0] if named else "linf").lower()
    if not has_budget or norm in ("l2", "2"):
        return "l2"
    if norm not in ("linf", "inf"):
        raise RobustvitError(f"{place}: {unknown_norm(kind.__name__, norm)}")
    return "linf"


def unknown_norm(attack: str, norm: object) -> str:
    return f"{attack} works in the norm {norm}, and only budgets in linf and l2 can be checked"
