"""Reach the user's own code, given as `package.module:name`."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from robustvit.errors import RobustvitError, first_line

LIBRARIES = ("torch", "torchvision", "timm", "robustvit")


@contextmanager
def users_code(name: str, passes: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn what the user's code called `name` raises into one line, unless it is in `passes`."""
    try:
        yield
    except passes:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise RobustvitError(f"{name} raised {cause}") from error


def import_object(path: str) -> Any:
    module_name, _, name = path.partition(":")
    if "" not in sys.path:  # an installed command, unlike `python -m`, leaves this folder out
        sys.path.append("")
    with users_code(path):
        return getattr(import_module(module_name), name)


def code_hash(path: str, parts: Iterable[Any]) -> str:
    """Of the files that define `path` and `parts`. It changes with any edit to them."""
    names = {path.partition(":")[0], *(getattr(part, "__module__", "") for part in parts)}
    own = (sys.modules.get(name) for name in names if name.split(".")[0] not in LIBRARIES)
    files = filter(None, (getattr(module, "__file__", None) for module in own))
    hashes = sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] for file in files)
    return "".join(hashes)
