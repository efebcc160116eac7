"""A lookup by name of the classes that the modules of one package define."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import TypeVar

T = TypeVar("T", bound=type)
Registered = TypeVar("Registered", bound=type)


class Registry(Mapping[str, T]):
    """Maps each registered class's `name` to the class.

    The modules of `package` are imported at the first lookup, so a new file needs no list.
    """

    def __init__(self, package: str) -> None:
        self._package, self._classes = package, dict[str, T]()

    def register(self, kind: Registered) -> Registered:
        """A class decorator."""
        name = vars(kind)["name"]
        known = self._classes.setdefault(name, kind)  # type: ignore[arg-type]
        if (known.__module__, known.__qualname__) != (kind.__module__, kind.__qualname__):
            raise ValueError(f"the name {name} is already taken in {known.__module__}")
        return kind

    @cached_property
    def _loaded(self) -> dict[str, T]:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        return self._classes

    def __getitem__(self, name: str) -> T:
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._loaded))

    def __len__(self) -> int:
        return len(self._loaded)
