"""What people call their splits."""

import re

SPLIT_OF = {
    **dict.fromkeys(("train", "training", "noisy_train"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "clean_val"), "val"),
    **dict.fromkeys(("test", "testing", "clean_test"), "test"),
}


def split_named_in(name: str) -> str | None:
    """By its last word that names one, as in `test_set`, `trainLabels` or `data/val-0001`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next(filter(None, (SPLIT_OF.get(word.lower()) for word in reversed(words))), None)
