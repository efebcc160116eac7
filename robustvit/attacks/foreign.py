"""Any class that is used as torchattacks' are: `Class(model, **options)(images, labels)`."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from torch import OutOfMemoryError, Tensor

from robustvit.attacks.base import Subject, WholeBatch
from robustvit.errors import RobustvitError, first_line
from robustvit.imports import import_object


@dataclass(frozen=True, kw_only=True)
class Foreign(WholeBatch):
    returns_last = True

    path: str
    options: str = "{}"  # as JSON, so that the attack can be hashed
    eps: float | None = None
    norm: str = "linf"
    uses_gradient: bool = True
    code: str = ""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.path

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.path

    @property
    def most_passes(self) -> int:
        return 100  # unknown; only time estimates use it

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


def budget_parameter(kind: Any) -> str | None:
    """Left at the class's own default, the budget could be far below the one in the table."""
    parameters = inspect.signature(kind).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return next(
        (name for name in ("eps", "epsilon") if name in parameters), "eps" if passes_on else None
    )
