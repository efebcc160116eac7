"""The error that users see, and the phrases that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class RobustvitError(ValueError):
    """A problem that the user can fix. The message is one line and names the cause."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggestion(name: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    nearest = nearest or [choice for choice in choices if str(name).endswith(f"_{choice}")]
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {some_of(choices, 12)}"


def first_line(error: BaseException, width: int = 200) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:width] if lines else type(error).__name__
