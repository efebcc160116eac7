"""Follow the user's own code from some objects: through attributes, closures and globals."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from textwrap import dedent
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from robustvit.utils.files import digest

INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# A longer container holds data, not parts of a model.
MAX_ITEMS = 256


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Each object once. Installed libraries' own functions and classes are not entered."""
    waiting, seen = list(roots), dict[int, Any]()
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item  # kept, so that its id is not given to another
            yield item
            waiting += _named_by(item)


def reached_code(roots: Iterable[Any]) -> str:
    """A hash of the user's functions that `roots` can call. Empty if there are none.

    Comments, layout and the rest of their files do not change it.
    """
    functions = (item for item in reachable(roots) if type(item) is FunctionType and _is_own(item))
    texts = sorted(set(filter(None, map(_source, functions))))
    return digest(texts)[:16] if texts else ""


def _is_own(item: Any) -> bool:
    module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
    if module is None or module.__name__.partition(".")[0] == "robustvit":
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or bool(file and not file.startswith(INSTALLED))


def _named_by(item: Any) -> list[Any]:
    if type(item) in (list, tuple, dict):
        return [*(item.values() if type(item) is dict else item)] if len(item) <= MAX_ITEMS else []
    if type(item) in (staticmethod, classmethod, MethodType, property, partial):
        parts = ("__func__", "__self__", "fget", "func", "args", "keywords")
        return [getattr(item, name, None) for name in parts]
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_own(item) else []
    if type(item) is FunctionType:
        return _named_by_function(item)
    if isinstance(item, nn.Module) or _is_own(type(item)):
        return [type(item), *getattr(item, "__dict__", {}).values()]
    return []


def _named_by_function(function: FunctionType) -> list[Any]:
    found = [vars(function).get("__wrapped__")]
    if not _is_own(function):
        return found
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a cell that has no value yet
            found.append(cell.cell_contents)
    names = set(_names(function.__code__))
    spaces = [function.__globals__]
    for space in spaces:  # it grows by the user's modules that are named, as in `helper.defend`
        for value in (space[name] for name in sorted(names & space.keys())):
            found.append(value)
            is_new_module = isinstance(value, ModuleType) and all(
                vars(value) is not s for s in spaces
            )
            spaces += [vars(value)] if is_new_module and _is_own(value) else []
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _source(function: FunctionType) -> str:
    text = ""
    # A generated function has no source, and a lambda's lines may not stand alone.
    with suppress(OSError, SyntaxError):
        text = dedent(inspect.getsource(function))
        text = ast.unparse(ast.parse(text))
    return text
