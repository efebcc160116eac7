"""What `attack:` in a suite can name: one of ours, one of torchattacks', or the user's class."""

import inspect
import json
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

from robustvit.attacks import attack_classes
from robustvit.attacks.base import AnyNorm, Attack
from robustvit.attacks.foreign import Foreign, step_settings
from robustvit.attacks.step_size import step_for
from robustvit.errors import RobustvitError, suggestion
from robustvit.imports import import_object
from robustvit.settings import PixelDistance, build, check_keys, convert
from robustvit.threats.norms import NORMS, NormName

Maker = Callable[[dict[str, Any], str], Attack]
TORCHATTACKS_QUERIES = ("Square", "SPSA", "OnePixel", "Pixle", "GN")
NUMBER = re.compile(r"[-+.\deE]*\d(/[.\d]+)?")


def attack_maker(name: str, place: str) -> Maker:
    """A function from a cell's values and its place in the file to the attack."""
    if ":" not in name:
        makers = _own_makers()
        if name.lower() not in makers:
            raise RobustvitError(f"{place}: unknown attack {name}; {suggestion(name, makers)}")
        return makers[name.lower()]
    if name.startswith("torchattacks:") and not find_spec("torchattacks"):
        raise RobustvitError(f"{place}: {name} needs `pip install --no-deps torchattacks requests`")
    kind = import_object(name)
    if not isinstance(kind, type):
        raise RobustvitError(f"{place}: {name} is not a class")
    return partial(_own, kind, {}) if issubclass(kind, Attack) else partial(_foreign, name, kind)


def _own_makers() -> dict[str, Maker]:
    makers: dict[str, Maker] = {}
    for name, kind in attack_classes().items():
        makers[name] = partial(_own, kind, {})
        if issubclass(kind, AnyNorm):
            makers[f"{name}-l2"] = partial(_own, kind, {"norm": "l2"})
    return makers


def _own(kind: type[Attack], named: dict[str, str], values: dict[str, Any], place: str) -> Attack:
    """`named` is what the attack's name already says."""
    norm = str((named | values).get("norm", kind.norm)).lower()
    if named and norm != named["norm"]:
        raise RobustvitError(f"{place}: the attack's name says {named['norm']}, but norm is {norm}")
    # Only in L∞ is a distance of 1 or more surely a mistake.
    return build(kind, named | values, place, {} if norm == "linf" else {PixelDistance: float})


def _foreign(path: str, kind: type, values: dict[str, Any], place: str) -> Attack:
    parameters = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(values, [*list(parameters)[1:], "eps", "norm", "access"], place)
    if parameters.keys() & {"eps", "epsilon"} and "eps" not in values:
        raise RobustvitError(f"{place}: eps is missing, and without it no bound can be checked")
    norm = convert(
        values.get("norm") or _norm_of(kind, "eps" in values, place),
        NormName,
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
        options["norm"] = NORMS[norm].title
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
