"""Any class that is used as torchattacks' are: `Class(model, **options)(images, labels)`."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from torch import OutOfMemoryError, Tensor

from robustvit.attacks.base import Subject, WholeBatch
from robustvit.errors import RobustvitError, first_line
from robustvit.imports import import_object

STEP_COUNTS = ("steps", "num_steps", "n_steps", "n_iter", "nb_iter", "iters", "iterations")


@dataclass(frozen=True, kw_only=True)
class Foreign(WholeBatch):
    returns_last = True

    path: str
    options: str = "{}"  # as JSON, so that the attack can be hashed
    eps: float | None = None
    norm: str = "linf"
    uses_gradient: bool = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.path

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.path

    @property
    def most_passes(self) -> int:
        return 100  # unknown; only time estimates use it

    @property
    def walk(self) -> tuple[float, int] | None:
        settings = step_settings(import_object(self.path), json.loads(self.options))
        return None if settings is None else settings[1:]

    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        kind, options = import_object(self.path), json.loads(self.options)
        if self.eps is not None and (parameter := budget_parameter(kind)):
            options[parameter] = self.eps
        try:
            crafted = kind(model, **options)(x.contiguous(), label)
        except (RobustvitError, MemoryError, OutOfMemoryError):
            raise
        except Exception as error:  # the user's own code
            raise RobustvitError(
                f"{self.path} raised {type(error).__name__}: {first_line(error)}"
            ) from error
        if not isinstance(crafted, Tensor) or crafted.shape != x.shape:
            raise RobustvitError(f"{self.path} must return a tensor of its images' shape")
        return crafted.to(x)


def step_settings(kind: Any, options: dict[str, Any]) -> tuple[str, float, int] | None:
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


def budget_parameter(kind: Any) -> str | None:
    """Left at the class's own default, the budget could be far below the one in the table."""
    parameters = inspect.signature(kind).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return next(
        (name for name in ("eps", "epsilon") if name in parameters), "eps" if passes_on else None
    )
