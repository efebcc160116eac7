"""PGD and MI toward one wrong class, which is drawn at random for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.losses import log_odds
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.randomness import key_of, uniform


class TowardGoal(Stepper):
    starts_clean = nests = False
    outlasts_success = True

    @property
    def stream(self) -> str:
        return "goal"  # so that all targeted attacks give an image the same goal

    def goal(self, label: Tensor, key: Tensor, classes: int) -> Tensor:
        """`key` is the image's own, as the engine has it before any attack."""
        draw = uniform(key, torch.full_like(key, 1 << 22), 1)[:, 0]
        return (label + 1 + (draw * (classes - 1)).long()) % classes

    def init(self, state: State, clean_logits: Tensor) -> State:
        own_key = state["key"] ^ key_of(self.stream)
        goal = self.goal(state["label"], own_key, clean_logits.shape[1])
        return super().init(state, clean_logits) | {"goal": goal}  # type: ignore[safe-super]

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return -log_odds(logits, state["goal"])

    def is_satisfied(self, logits: Tensor, state: State) -> Tensor:
        return logits.argmax(1) == state["goal"]


@dataclass(frozen=True, kw_only=True)
class TargetedPGD(TowardGoal, PGD):
    name, title = "pgd-t", "Targeted PGD"


@dataclass(frozen=True, kw_only=True)
class TargetedMI(TowardGoal, MI):
    name, title = "mi-t", "Targeted MI"
