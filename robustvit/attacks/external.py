"""Any class that is used as torchattacks' are: `Class(model, **options)(images, labels)`."""

import inspect
import json
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from torch import OutOfMemoryError, Tensor

from robustvit.attacks.base import Attack, AttackedModel, WholeBatch, unknown_norm
from robustvit.attacks.step_size import step_for
from robustvit.config.fields import AnyCase, PixelDistance
from robustvit.config.parsing import check_keys, convert
from robustvit.errors import RobustvitError
from robustvit.threats.base import DEFAULT_NORM, THREATS, norm_names
from robustvit.utils.imports import import_object, users_code

STEP_COUNTS = ("steps", "num_steps", "n_steps", "n_iter", "nb_iter", "iters", "iterations")
TORCHATTACKS_QUERIES = ("Square", "SPSA", "OnePixel", "Pixle", "GN")
# YAML 1.2 leaves these as text, which a class would take for true.
BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class ExternalAttack(WholeBatch):
    """The class at `path`, called with `options`. They are JSON, so that it can be hashed."""

    returns_last = True

    path: str
    options: str = "{}"
    eps: float | None = None
    norm: str = DEFAULT_NORM
    uses_gradient: bool = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.path

    title = name  # type: ignore[assignment]

    @property
    def implementation(self) -> type:
        return import_object(self.path)

    @property
    def fixed_steps(self) -> tuple[float, int] | None:
        settings = _step_settings(self.implementation, json.loads(self.options))
        return None if settings is None else settings[1:]

    def perturb(self, model: AttackedModel, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        kind, options = self.implementation, json.loads(self.options)
        if self.eps is not None and (parameter := _budget_parameter(kind)):
            options[parameter] = self.eps
        with users_code(self.path, passes=(RobustvitError, MemoryError, OutOfMemoryError)):
            crafted = kind(model, **options)(x.contiguous(), label)
        if not isinstance(crafted, Tensor) or crafted.shape != x.shape:
            raise RobustvitError(f"{self.path} must return a tensor of its images' shape")
        return crafted.to(x)


def external_attack(path: str, kind: type, values: dict[str, Any], place: str) -> Attack:
    """The attack for the class `kind` at `path`, from the `values` that a suite has at `place`."""
    parameters, own_keys = inspect.signature(kind).parameters, ("eps", "norm", "access")
    if not _takes_any_keyword(kind):
        check_keys(values, [*list(parameters)[1:], *own_keys], place)
    if parameters.keys() & {"eps", "epsilon"} and "eps" not in values:
        raise RobustvitError(f"{place}: eps is missing, and without it no bound can be checked")
    # Without a budget, only distances are measured.
    norm = str(values.get("norm") or (_norm_of(kind) if "eps" in values else "l2")).lower()
    if norm not in norm_names():
        raise RobustvitError(f"{place}: {unknown_norm(kind, norm)}")
    limit = THREATS[norm].max_distance
    eps = convert(values.get("eps"), PixelDistance | None, f"{place}: eps", max_distance=limit)
    options = {
        key: float(value)
        if isinstance(value, Fraction)
        else BOOLEANS.get(str(value).lower(), value)
        for key, value in values.items()
        if key not in own_keys
    }
    if eps and (stepping := _step_settings(kind, options)) and stepping[0] not in options:
        name, own_step, steps = stepping
        if (step := step_for(eps, steps, own_step)) != own_step:
            options[name] = step
    if "norm" in parameters:
        options["norm"] = norm.capitalize()
    try:
        text = json.dumps(options, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise RobustvitError(f"{place}: options are numbers, text, or lists of them") from error
    usual = "query" if path.removeprefix("torchattacks:") in TORCHATTACKS_QUERIES else "white-box"
    choices = AnyCase[Literal["white-box", "query"]]
    uses_gradient = convert(values.get("access", usual), choices, f"{place}: access") != "query"
    return ExternalAttack(path=path, options=text, eps=eps, norm=norm, uses_gradient=uses_gradient)


def _norm_of(kind: type) -> str:
    """By the class's own attribute or its name."""
    own, named = getattr(kind, "norm", None), re.search(r"L[012](?!\d)", kind.__name__)
    norm = own if isinstance(own, str | int) else named[0] if named else DEFAULT_NORM
    return "l" + str(norm).lower().removeprefix("l")


def _step_settings(kind: Any, options: dict[str, Any]) -> tuple[str, float, int] | None:
    """The name of its step size, that size and its number of steps, where its parameters tell."""
    values = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    is_torchattacks = any(base.__module__.startswith("torchattacks") for base in kind.__mro__)
    count = next((name for name in STEP_COUNTS if name in values), None)
    # Elsewhere, an alpha is a step only beside torchattacks' other names.
    has_alpha = "alpha" in values and (is_torchattacks or values.keys() >= {"eps", "steps"})
    name = "alpha" if has_alpha and "step_size" not in values else "step_size"
    values |= options
    size, steps = values.get(name), values[count] if count else int(is_torchattacks)
    is_known = isinstance(size, int | float) and isinstance(steps, int | float) and size * steps > 0
    return (name, size, int(steps)) if is_known else None  # type: ignore[return-value]


def _budget_parameter(kind: type) -> str | None:
    """Left at the class's own default, the budget could be far below the one in the table."""
    named = (name for name in ("eps", "epsilon") if name in inspect.signature(kind).parameters)
    return next(named, "eps" if _takes_any_keyword(kind) else None)


def _takes_any_keyword(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
