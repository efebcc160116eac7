"""Messages name the command's options. A caller in Python is told of its keywords instead."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from robustvit.errors import RobustvitError

RENAMED = {"target": "model", "surrogate": "surrogates", "group": "groups", "input-size": "size"}
FLAGS = {"allow-chance", "skip-unreadable", "restrict-classes", "ema", "jigsaw", "pretext"}
# A word that follows an option is its value, unless it is one of these.
PROSE = {
    *("and", "or", "to", "is", "has", "must", "would", "names", "needs", "changes", "repeats"),
    *("weights", "checkpoints", "twice", "gives", "give", "change", "for", "at", "if", "in"),
    *("was", "does", "as", "with", "takes"),
}
# A command in backticks stays as it is.
OPTION = re.compile(
    r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)"
    r"(?: ((?<=--data )[^;]*?(?=: no such| is neither)|[^\s;:)]*[^\s;:).,]))?"
)
BARE_VALUE = re.compile(r"[\d.e-]+|[A-Z]+")


def in_python_terms(message: str) -> str:
    """`--split all` becomes `split="all"`, and `--label-column` becomes `label_column=`."""

    def keyword(found: re.Match[str]) -> str:
        option, value = found.groups()
        if option is None:
            return found[0]
        name = RENAMED.get(option, option.replace("-", "_"))
        if option in FLAGS or value is None or value in PROSE:
            return f"{name}={'True' if option in FLAGS else ''}{f' {value}' if value else ''}"
        if re.fullmatch(r"[\d.]+([,x][\d.]+)+", value):
            return f"{name}=({', '.join(re.split('[,x]', value))})"
        return f"{name}={value}" if BARE_VALUE.fullmatch(value) else f'{name}="{value}"'

    return OPTION.sub(keyword, message)


def naming_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except RobustvitError as error:
            error.args = (in_python_terms(str(error)),)
            raise

    return call
