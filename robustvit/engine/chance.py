"""Stop before any attack if a model's outputs do not mean what the labels do."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.special import bdtrc

from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import is_placeholder
from robustvit.data.stream import load_pixels
from robustvit.engine.rows import is_correct
from robustvit.engine.runner import Runner
from robustvit.errors import RobustvitError, some_of
from robustvit.results.statistics import interval, sign_test

MOST_IMAGES = 256


def check_accuracy(runners: Iterable[Runner], images: ImageSet, allow_chance: bool) -> None:
    for runner in runners:
        runner.labels(images)  # a class that the model does not know is an error in any case
        if not allow_chance and (reason := doubt(runner, images)):
            raise RobustvitError(f"{reason}. --allow-chance goes on anyway")


def doubt(runner: Runner, images: ImageSet) -> str | None:
    if (labels := runner.labels(images)) is None:
        return None
    return _text_order(runner, images, labels) or _chance_accuracy(runner, images, labels)


def _text_order(runner: Runner, images: ImageSet, labels: np.ndarray) -> str | None:
    """ImageFolder puts folder 10 before 2. Classes 0 and 1 stay right, which is above chance."""
    if not is_placeholder(runner.classes) or len(runner.classes) <= 10:
        return None
    order = images.spread_order(seed=0)[: MOST_IMAGES // 4]
    pixels = load_pixels(images, order, runner.model.preprocessing).to(runner.device)
    output = runner.verdicts(pixels).argmax(1).cpu().numpy()
    as_text = np.array(sorted(range(len(runner.classes)), key=str))
    by_number, by_text = output == labels[order], as_text[output] == labels[order]
    wins, losses = int((by_text & ~by_number).sum()), int((by_number & ~by_text).sum())
    if wins > losses and sign_test(wins, losses) < 1e-3:
        return (
            f"{runner.model.name} gets {by_number.sum()} of {len(order)} clean images right, but "
            f"{by_text.sum()} if its outputs are the classes {some_of(as_text, 4)}, sorted as "
            "text. Name them in that order with --classes FILE"
        )
    return None


def _chance_accuracy(runner: Runner, images: ImageSet, labels: np.ndarray) -> str | None:
    """Looks at ever more images, and stops looking as soon as the model is clearly better."""
    order = images.spread_order(seed=0)[:MOST_IMAGES]
    chance = 1 / len(runner.classes)
    seen = correct = 0
    while seen < len(order):
        part = order[seen : seen + min(max(seen, 2), runner.batch_size)]
        pixels = load_pixels(images, part, runner.model.preprocessing).to(runner.device)
        label = torch.from_numpy(labels[part]).to(runner.device)
        correct += int(is_correct(runner.verdicts(pixels), label).sum())
        seen += len(part)
        # With many classes, a few hits are rare by luck and still no sign of a working model.
        if correct >= 0.1 * seen and bdtrc(correct - 1, seen, chance) < 1e-3:
            return None
    if interval(correct, seen)[1] / 100 < chance + 0.2 * (1 - chance) and (
        correct < 0.02 * seen or bdtrc(correct - 1, seen, chance) > 1e-3
    ):
        return (
            f"{runner.model.name} gets {correct} of {seen} clean images right, about chance. "
            "Likely causes: labels that count from 1, another class order, the wrong "
            "normalisation, or untrained weights"
        )
    return None
