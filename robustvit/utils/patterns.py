"""Match names against the patterns that users type, such as `pgd*`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    # A name may have brackets in it, so it also matches as plain text.
    return [
        n for n in names if any(n == pattern or fnmatchcase(n, pattern) for pattern in patterns)
    ]
