"""The L2 versions of PGD, APGD and AutoAttack. Their budgets may be above 1."""

from dataclasses import dataclass

from pyautoattack.square import SquareAttack
from torch import Tensor

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD, TowardRival
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.base import Stage, State, Subject, WholeBatch
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.geometry import per_image, project, random_direction
from robustvit.attacks.pgd import PGD
from robustvit.attacks.randomness import uniform
from robustvit.attacks.square_shapes import for_any_shape


@dataclass(frozen=True, kw_only=True)
class PGDL2(PGD):
    name, title, norm = "pgd-l2", "PGD-L2", "l2"
    nests = True

    eps: float  # type: ignore[assignment]
    step_size: float = None  # type: ignore[assignment]

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean, key, age = state["clean"], state["key"], state["age"]
        radius = self.eps * per_image(uniform(key, age + 1, 1)[:, 0])
        start = clean + radius * random_direction(clean, key, age, self.norm)
        return {"x": project(start, clean, self.eps, self.norm)}


@dataclass(frozen=True, kw_only=True)
class APGDL2(APGD):
    name, title, norm = "apgd-l2", "APGD-CE-L2", "l2"

    eps: float  # type: ignore[assignment]


class TowardRivalL2(TowardRival):
    norm = "l2"


@dataclass(frozen=True, kw_only=True)
class TargetedAPGDL2(TargetedAPGD):
    name, title, norm = "apgd-t-l2", "APGD-T-L2", "l2"
    one_rival = TowardRivalL2

    eps: float  # type: ignore[assignment]


class TargetedFABL2(TargetedFAB):
    norm = "l2"


@dataclass(frozen=True, kw_only=True)
class SquareL2(WholeBatch):
    """The authors' code. It draws one window for a whole batch."""

    norm = "l2"
    uses_gradient = needs_reference = False

    eps: float
    queries: int

    @property
    def most_passes(self) -> int:
        return self.queries

    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        options = {"n_queries": self.queries, "resc_schedule": False, "seed": int(key[0]) % 2**32}
        square = SquareAttack(model, "L2", eps=self.eps, device=x.device, **options)
        return for_any_shape(square).perturb(x, label)


@dataclass(frozen=True, kw_only=True)
class AutoAttackL2(AutoAttack):
    name, title, norm = "autoattack-l2", "AutoAttack-L2", "l2"

    eps: float  # type: ignore[assignment]

    def stages(self, classes: int) -> list[Stage]:
        targeted = {"eps": self.eps, "steps": self.steps, "rivals": self.rivals}
        return [
            APGDL2(eps=self.eps, steps=self.steps),
            *TargetedAPGDL2(**targeted).stages(classes),  # type: ignore[arg-type]
            *TargetedFABL2(**targeted).stages(classes),  # type: ignore[arg-type]
            SquareL2(eps=self.eps, queries=self.queries),
        ]
