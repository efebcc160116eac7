"""One algorithm a file. A file that defines `ATTACK` is an attack that suites can name."""

import pkgutil
from importlib import import_module

from robustvit.attacks.base import Attack


def attack_classes() -> dict[str, type[Attack]]:
    modules = (import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return {module.ATTACK.name: module.ATTACK for module in modules if hasattr(module, "ATTACK")}
