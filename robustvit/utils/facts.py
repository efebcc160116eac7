"""What was found out about the data or a model, and how it is known."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

# Stated by the user, read from the files, or assumed for want of either.
Origin = Literal["stated", "read", "assumed"]


class Fact(NamedTuple):
    text: str
    origin: Origin


def listed(facts: Iterable[Fact]) -> str:
    return ", ".join(f"{text} ({origin})" for text, origin in facts)
