"""Each of our cells as torchattacks, pyautoattack and Foolbox would run it.

A peer is a function from a model and one of our attacks to `craft(x, label) -> images`.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from robustvit.attacks.base import Attack

Craft = Callable[[Tensor, Tensor], Tensor]


def with_torchattacks(model: nn.Module, attack: Any) -> Craft:
    import torchattacks as peer

    if attack.name == "autoattack":
        ensemble = peer.AutoAttack(model, eps=attack.eps, n_classes=attack.rivals + 1, seed=0)
        for part in ensemble._autoattack.attacks[:3]:
            part.steps = attack.steps  # its own 10 steps are not the standard protocol
        return ensemble
    return {
        "fgsm": lambda: peer.FGSM(model, attack.eps),
        "bim": lambda: peer.BIM(model, attack.eps, attack.step_size, attack.steps),
        "pgd": lambda: peer.PGD(model, attack.eps, attack.step_size, attack.steps),
        "mi": lambda: peer.MIFGSM(
            model, attack.eps, attack.step_size, attack.steps, attack.momentum
        ),
        "cw": lambda: peer.CW(model, attack.c, attack.kappa, attack.steps, attack.learning_rate),
        "square": lambda: peer.Square(model, eps=attack.eps, n_queries=attack.queries),
    }[attack.name]()


def with_pyautoattack(model: nn.Module, attack: Any) -> Craft:
    from pyautoattack import AutoAttack, checks
    from pyautoattack.square import SquareAttack

    if attack.name == "square":
        return SquareAttack(model, n_queries=attack.queries, eps=attack.eps).perturb

    def craft(x: Tensor, label: Tensor) -> Tensor:
        official = AutoAttack(model, eps=attack.eps, seed=0, device=x.device)
        # Its self-checks run once in a real evaluation, and would weigh unfairly on a short one.
        with (
            patch.object(checks, "check_randomized"),
            patch.object(checks, "check_dynamic"),
            patch.object(checks, "check_range_output", return_value=1000),
        ):
            return official.run_standard_evaluation(x, label, batch_size=len(x))[0]

    return craft


def with_foolbox(model: nn.Module, attack: Any) -> Craft:
    import foolbox

    wrapped = foolbox.PyTorchModel(model, (0, 1), device=next(model.parameters()).device)
    peer = {
        "fgsm": lambda: foolbox.attacks.FGSM(),
        "pgd": lambda: foolbox.attacks.LinfPGD(abs_stepsize=attack.step_size, steps=attack.steps),
        "cw": lambda: foolbox.attacks.L2CarliniWagnerAttack(
            1, attack.steps, attack.learning_rate, attack.kappa, attack.c
        ),
    }[attack.name]()
    # `run` leaves out the scoring pass, which the benchmark makes itself.
    budget = {} if attack.budget is None else {"epsilon": attack.budget}

    def craft(x: Tensor, label: Tensor) -> Tensor:
        crafted = peer.run(wrapped, x, label, **budget)
        failed = ~crafted.flatten(1).any(1)  # its CW returns a black image then
        return x.where(failed[:, None, None, None], crafted)

    return craft


def with_both(model: nn.Module, attack: Attack) -> Craft:
    return (with_pyautoattack if attack.name == "autoattack" else with_torchattacks)(model, attack)


# Foolbox has neither Square nor AutoAttack, and pyautoattack has nothing else.
PEERS = {
    "whitebox": {"torchattacks": with_torchattacks, "foolbox": with_foolbox},
    "autoattack": {"pyautoattack": with_pyautoattack, "torchattacks": with_torchattacks},
    "blackbox-query": {"pyautoattack": with_pyautoattack, "torchattacks": with_torchattacks},
    "blackbox-transfer": {"torchattacks+pyautoattack": with_both},
}
