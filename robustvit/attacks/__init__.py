"""One algorithm a file. A class that sets its own `name` is an attack that suites can name."""

import pkgutil
from importlib import import_module

from robustvit.attacks.base import Attack


def attack_classes() -> dict[str, type[Attack]]:
    modules = (import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return {
        kind.name: kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type)
        and issubclass(kind, Attack)
        and isinstance(vars(kind).get("name"), str)
    }
