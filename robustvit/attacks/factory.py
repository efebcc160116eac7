"""Build an attack from its name in a suite and the values beside that name."""

import inspect
import re
from contextlib import suppress
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from robustvit.attacks.base import ATTACKS, AnyNorm, Attack
from robustvit.attacks.external import external_attack
from robustvit.config.fields import parse_number
from robustvit.config.parsing import parse
from robustvit.errors import RobustvitError, suggestion
from robustvit.threats.base import THREATS, ThreatModel
from robustvit.utils.imports import import_object

NUMBER = re.compile(r"[-+.\deE]*\d( */ *[.\d]+)?")


def make_attack(name: str, values: dict[str, Any], place: str) -> Attack:
    """The attack that a suite's entry describes.

    Args:
        name: A registered name such as `pgd`, one with a norm such as `pgd-l2`, or `module:Class`.
        values: Its parameters.
        place: Where the user typed them, for error messages.
    """
    values = {key: _as_number(value) for key, value in values.items()}
    kind, named_norm = _imported(name, place) if ":" in name else _registered(name, place)
    if not issubclass(kind, Attack):
        return external_attack(name, kind, values, place)
    if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
        raise RobustvitError(f"{place}: {name} needs @dataclass(frozen=True, kw_only=True)")
    if named_norm and str(values.setdefault("norm", named_norm)).lower() != named_norm:
        problem = f"the attack's name says {named_norm}, but norm is {values['norm']}"
        raise RobustvitError(f"{place}: {problem}")
    threat = THREATS.get(str(values.get("norm", kind.norm)).lower(), ThreatModel)
    return parse(kind, values, place, max_distance=threat.max_distance)


def registered_kind(name: object) -> type[Attack]:
    """The class that is registered as `name`, or else the base of them all."""
    return ATTACKS.get(str(name).lower(), Attack)


def fallback_attack(eps: float, norm: str) -> Attack:
    """The attack that takes over where a gradient is missing or masked."""
    (kind,) = (kind for kind in ATTACKS.values() if vars(kind).get("is_fallback"))
    return kind(eps=eps, norm=norm)  # type: ignore[call-arg]


def _as_number(value: Any) -> Any:
    """YAML reads 8/255 as text. As a Fraction it still shows that it was no bare number."""
    with suppress(ValueError):
        if isinstance(value, str) and NUMBER.fullmatch(value):
            return (Fraction if "/" in value else float)(parse_number(value))
    return value


def _registered(name: str, place: str) -> tuple[type, str | None]:
    """The class, and the norm that the name ends in."""
    known: dict[str, tuple[type, str | None]] = {}
    for own_name, kind in ATTACKS.items():
        norms = kind.norms() if issubclass(kind, AnyNorm) else ()
        known[own_name] = kind, None
        known |= {f"{own_name}-{norm}": (kind, norm) for norm in norms if norm != kind.norm}
    titles = {kind.title.lower(): own for own, kind in ATTACKS.items()}
    name = name if name.lower() in known else titles.get(name.lower(), name)
    if name.lower() not in known:
        raise RobustvitError(f"{place}: unknown attack {name}; {suggestion(name, known)}")
    return known[name.lower()]


def _imported(name: str, place: str) -> tuple[type, None]:
    if name.startswith("torchattacks:") and not find_spec("torchattacks"):
        raise RobustvitError(f"{place}: {name} needs `pip install --no-deps torchattacks requests`")
    if not isinstance(kind := import_object(name), type):
        raise RobustvitError(f"{place}: {name} is not a class")
    return kind, None
