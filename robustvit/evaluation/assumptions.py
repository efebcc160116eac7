"""Check what was assumed about a model against the images, before any figure rests on it."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import class_order, imagenet_classes, is_placeholder
from robustvit.data.preprocessing import LARGEST_SMALL_IMAGE, Preprocessing
from robustvit.data.stream import chunks
from robustvit.devices import is_out_of_memory
from robustvit.engine.outputs import is_usable
from robustvit.engine.probe import ModelFailed, seeded_pass
from robustvit.engine.runner import Runner
from robustvit.errors import RobustvitError
from robustvit.evaluation.class_order import better_order, is_clear, order_gain
from robustvit.evaluation.model_input import usual_shape
from robustvit.models.classifier import Classifier
from robustvit.results.statistics import interval

MOST_IMAGES = 256
# The checks go on to more images only while an alternative gets this many more right.
SAMPLE_SIZES, MIN_LEAD = (64, 256, 1024), 3
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR = ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201))
MNIST = ((0.1307,), (0.3081,))
# None, centred, from -1 to 1, and from 0 to 255.
FOR_ANY_IMAGES = (((0.0,), (1.0,)), ((0.5,), (1.0,)), ((0.5,), (0.5,)), ((0.0,), (1 / 255,)))
# For an image that is unreadable, or whose outputs are not finite.
NO_CLASS = -1
MODEL_LIBRARIES = ("timm.models.", "torchvision.models.")


def check_assumptions(
    runners: Iterable[Runner], images: ImageSet, available: ImageSet, allow_chance: bool
) -> None:
    """`images` are a checked sample of `available`, which may have more to judge by."""
    for runner in runners:
        runner.labels(images)  # a class that the model does not know is an error in any case
        if allow_chance:
            continue
        reasons = [at_chance(runner, images), better_reading(runner, images, available)]
        if any(reasons):
            raise RobustvitError(
                ". ".join([*filter(None, reasons), "--allow-chance goes on anyway"])
            )


def better_reading(runner: Runner, images: ImageSet, available: ImageSet) -> str | None:
    """Another class order, normalisation or size than the assumed one, if it is clearly better."""
    if not images.labelled or images.adversarial:
        return None
    model, rivals = runner.model, list(_other_inputs(runner, images))
    order = class_order(images, runner.all_classes, model.origin("classes"), model.trainer)
    order_is_open = is_placeholder(runner.all_classes) and order.origin != "read"
    if not (rivals or order_is_open):
        return None
    if len(available) > len(images) < SAMPLE_SIZES[-1]:
        images = available.sample(SAMPLE_SIZES[-1], seed=0)
    ours, spread = _Predictions(runner, model, images), images.spread_order(seed=0)
    others = [_Predictions(runner, rival, images) for rival in rivals]
    names = dict(zip(ours.labels.tolist(), images.labels, strict=True))
    for count in SAMPLE_SIZES:
        rows = spread[:count][ours.classes(spread[:count]) != NO_CLASS]
        predicted, labels, correct = ours.classes(rows), ours.labels[rows], ours.correct(rows)
        if _lacks_its_normalisation(runner) and correct > 0.2 * len(rows):
            return (
                f"{model.name} is a trained ImageNet network, and nothing normalises its input; "
                "give its --mean and --std, which are 0 and 1 if it takes [0,1] pixels"
            )
        order_is_open = order_is_open and order_gain(predicted, labels) >= MIN_LEAD
        others = [o for o in others if count <= MOST_IMAGES and _is_ahead(o, ours, rows)]
        # Each is the number of images that it gets right, and what the user should do.
        better = [
            (other.correct(rows), _advice(other.model.preprocessing, model))
            for other in others
            if _is_clearly_better(other, ours, rows)
        ]
        if order_is_open and (found := better_order(predicted, labels, names, len(runner.classes))):
            better.append(found)
        if better:
            most, advice = max(better)
            figure = f"{correct} of {len(rows)} clean images right"
            return f"{model.name} gets {figure}, but {most} {advice}"
        if not (others or order_is_open):
            break
    return None


class _Predictions:
    """The classes that `model`, which is the runner's or a variant of it, gives some images."""

    def __init__(self, runner: Runner, model: Classifier, images: ImageSet) -> None:
        self.runner, self.model, self.images = runner, model, images
        self.labels = np.asarray(runner.labels(images))
        self._classes = np.full(len(images), NO_CLASS)
        self._is_done = np.zeros(len(images), dtype=bool)

    def classes(self, rows: np.ndarray) -> np.ndarray:
        new, shape = rows[~self._is_done[rows]], self.model.preprocessing
        self._is_done[new] = True
        growth = max(shape.values // self.runner.model.preprocessing.values, 1)
        size = max(self.runner.batch_size // growth, 1)
        # A variant may fail on its input, and is then no rival.
        with nullcontext() if self.model is self.runner.model else suppress(ModelFailed):
            for read, x in chunks(self.images, new, shape, size, passed_over=[]):
                if len(read):
                    self._classes[read] = self._top_classes(x.to(self.runner.device)).cpu().numpy()
        return self._classes[rows]

    def are_right(self, rows: np.ndarray) -> np.ndarray:
        return self.classes(rows) == self.labels[rows]

    def correct(self, rows: np.ndarray) -> int:
        return int(self.are_right(rows).sum())

    @torch.no_grad()
    def _top_classes(self, x: Tensor) -> Tensor:
        runner = self.runner
        try:
            is_own = self.model is runner.model
            logits = runner(x) if is_own else runner.competing(seeded_pass(self.model, x))
        except (RuntimeError, MemoryError) as error:
            if len(x) == 1 or not is_out_of_memory(error):
                raise
        else:
            return torch.where(is_usable(logits), logits.argmax(1), NO_CLASS)
        return torch.cat([self._top_classes(half) for half in x.chunk(2)])


def _is_ahead(other: _Predictions, ours: _Predictions, rows: np.ndarray) -> bool:
    theirs, shape = other.model.preprocessing, ours.model.preprocessing
    # A model that needs a larger input, or pixels up to 255, scores low without.
    is_drastic = theirs.values > shape.values or min(theirs.std) < 0.01
    if is_drastic and 2 * ours.correct(rows) > len(rows):
        return False
    # Only where ours is wrong can another win, so most are shown few images.
    wrong = rows[~ours.are_right(rows)]
    if len(wrong) < MIN_LEAD or other.correct(wrong) < MIN_LEAD:
        return False
    return other.correct(rows) - ours.correct(rows) >= MIN_LEAD


def _is_clearly_better(other: _Predictions, ours: _Predictions, rows: np.ndarray) -> bool:
    is_right = ours.are_right(rows)
    wins, losses = other.correct(rows[~is_right]), int((~other.are_right(rows[is_right])).sum())
    # A module is meant to take [0,1] pixels, and more contrast helps a little on any dim ones.
    least = (~is_right).sum() / 4 if ours.model.is_plain_module else 0
    return is_clear(wins, losses) and wins - losses >= least


def _other_inputs(runner: Runner, images: ImageSet) -> Iterator[Classifier]:
    """The model under other usual values of the settings that were assumed."""
    model, shape = runner.model, runner.model.preprocessing
    is_normalised_inside = model.is_plain_module and runner.profile.normalises
    if model.origin("mean") == model.origin("std") == "assumed" and not is_normalised_inside:
        is_small = max(shape.size) <= LARGEST_SMALL_IMAGE
        published = (
            [MNIST] if shape.channels == 1 else [IMAGENET, CIFAR] if is_small else [IMAGENET]
        )
        for mean, std in (*FOR_ANY_IMAGES, *published):
            if not (np.allclose(mean, shape.mean) and np.allclose(std, shape.std)):
                yield model.variant({"mean": mean, "std": std})
    if model.origin("size") == "assumed":
        own, default = usual_shape(images)[1:], Preprocessing().size
        if max(own) < max(shape.size):
            yield model.variant({"size": own})
        elif max(shape.size) < max(default):
            yield model.variant({"size": default})


def _lacks_its_normalisation(runner: Runner) -> bool:
    """timm's and torchvision's weights all expect one, though they often do well enough without."""
    model = runner.model
    is_from_library = type(model.network).__module__.startswith(MODEL_LIBRARIES)
    is_bare = model.is_plain_module and is_from_library and not runner.profile.normalises
    return is_bare and model.origin("std") == "assumed" and runner.all_classes == imagenet_classes()


def _advice(better: Preprocessing, model: Classifier) -> str:
    mean, std = (",".join(f"{v:.6g}" for v in values) for values in (better.mean, better.std))
    options = f"--mean {mean} and --std {std}"
    if better.size != model.preprocessing.size:
        options = f"--input-size {'x'.join(map(str, dict.fromkeys(better.size)))}"
    return f"with {options}. State the settings that it was trained with"


def at_chance(runner: Runner, images: ImageSet) -> str | None:
    """Looks at ever more images, and stops looking as soon as the model is clearly better."""
    if not images.labelled:
        return None
    ours = _Predictions(runner, runner.model, images)
    order = images.spread_order(seed=0)[:MOST_IMAGES]
    chance = 1 / len(runner.classes)
    seen = correct = 0
    while seen < len(order):
        part = order[seen : seen + min(max(seen, 2), runner.batch_size)]
        correct += ours.correct(part)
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
