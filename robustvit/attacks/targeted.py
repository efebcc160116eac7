"""PGD and MI toward one wrong class, which is drawn at random for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State, Stepper
from robustvit.attacks.losses import log_odds
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.randomness import key_of, uniform


class Targeted(Stepper):
    """Put it before an untargeted attack among the bases of a class."""

    starts_clean = shares_prefix = False
    outlasts_success = is_targeted = True
    stream = "goal"  # shared, so that all targeted attacks give an image the same class

    def target_class(self, label: Tensor, key: Tensor, classes: int) -> Tensor:
        draw = uniform(key, torch.full_like(key, 1 << 22), 1)[:, 0]
        return (label + 1 + (draw * (classes - 1)).long()) % classes

    def init(self, state: State, clean_logits: Tensor) -> State:
        image_key = state["key"] ^ key_of(self.stream)  # undoes the scheduler's mixing
        target = self.target_class(state["label"], image_key, clean_logits.shape[1])
        return super().init(state, clean_logits) | {"target": target}  # type: ignore[safe-super]

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return -log_odds(logits, state["target"])

    def is_satisfied(self, logits: Tensor, state: State) -> Tensor:
        return logits.argmax(1) == state["target"]


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class TargetedPGD(Targeted, PGD):
    """PGD toward a random wrong class.

    Madry et al., 2018: https://arxiv.org/abs/1706.06083

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
    """

    name, title = "pgd-t", "Targeted PGD"


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class TargetedMI(Targeted, MI):
    """MI toward a random wrong class.

    Dong et al., 2018: https://arxiv.org/abs/1710.06081

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
        momentum: The weight of the earlier gradients.
    """

    name, title = "mi-t", "Targeted MI"
