"""Whether a model's unnamed outputs fit the labels clearly better in another order."""

import numpy as np

from robustvit.analysis.statistics import sign_test
from robustvit.data.labels.classes import timm_order
from robustvit.errors import some_of

# A false alarm stops a sound run, and each run makes several of these tests.
LEVEL = 1e-3


def is_clear(wins: int, losses: int) -> bool:
    return wins > losses and sign_test(wins, losses) < LEVEL


def order_gain(predicted: np.ndarray, labels: np.ndarray) -> int:
    """No order could get more of these images right than this many more."""
    pairs, counts = np.unique(np.stack([predicted, labels]), axis=1, return_counts=True)
    most = sum(counts[pairs[0] == output].max() for output in np.unique(predicted))
    return int(most - (predicted == labels).sum())


def better_order(
    predicted: np.ndarray, labels: np.ndarray, names: dict[int, str], outputs: int
) -> tuple[int, str] | None:
    """How many it gets right, and advice. `names` has the class that each output was taken for."""
    is_right = predicted == labels
    everything = range(outputs)
    usual = {"sorted as text": sorted(everything, key=lambda at: names.get(at, str(at)))}
    usual["sorted without regard to case"] = sorted(
        everything, key=lambda at: timm_order(names.get(at, str(at)))
    )
    usual["with their numbers sorted as text"] = sorted(everything, key=str)
    tried = [(how, np.array(order), np.array(order)[predicted]) for how, order in usual.items()]
    # An order that is fitted to one half of each class's images is judged on the other half.
    is_odd, crossed = np.argsort(np.argsort(labels, kind="stable")) % 2 == 1, predicted.copy()
    for half in (is_odd, ~is_odd):
        crossed[half] = _fitted(predicted[~half], labels[~half], outputs)[predicted[half]]
    tried.append(("", _fitted(predicted, labels, outputs), crossed))

    how, order, relabelled = max(tried, key=lambda each: (each[2] == labels).sum())
    is_better = relabelled == labels
    if not is_clear(int((is_better & ~is_right).sum()), int((is_right & ~is_better).sum())):
        return None
    classes = [names.get(at, str(at)).removeprefix("#") for at in order.tolist()]
    moved = (f"output {at} is {name}" for at, name in enumerate(classes) if order[at] != at)
    if how:
        reading = f"its outputs are the classes {some_of(classes, 4)}, {how}"
    else:
        reading = some_of(moved, 4)
    advice = f"if {reading}. Name them in their true order with --classes FILE"
    return int(is_better.sum()), advice


def _fitted(predicted: np.ndarray, labels: np.ndarray, outputs: int) -> np.ndarray:
    """For each output its class, so that most images are right. A tie leaves an output alone."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    used, places = np.unique(np.concatenate([predicted, labels]), return_inverse=True)
    counts = np.eye(len(used)) / 2
    np.add.at(counts, tuple(places.reshape(2, -1)), 1)
    order = np.arange(outputs)
    order[used] = used[linear_sum_assignment(counts, maximize=True)[1]]
    return order
