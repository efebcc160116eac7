import numpy as np
import pytest
import torch
from toys import hard_model, held_out_digits, run_cells

import robustvit

X, Y = held_out_digits(30)
SQUARE = "{attack: square, eps: 0.25, queries: 60}"


def numpy_scores(x):
    return hard_model()(torch.from_numpy(x.astype(np.float32))).detach().numpy()


def labels(x):
    return numpy_scores(x).argmax(1).tolist()


def counts(model, cells=SQUARE):
    return [row.correct for row in run_cells(cells, model, (X, Y)).rows]


def test_a_function_to_scores_gets_the_modules_figures():
    expected = counts(hard_model())
    assert counts(numpy_scores) == counts(lambda x: hard_model()(x)) == expected
    assert counts("test_predictor:numpy_scores") == expected and expected[1] < expected[0]


def test_a_function_to_labels_is_attacked_by_its_decisions():
    cell = "{attack: rays, eps: 0.25, queries: 100}"
    expected = counts(hard_model(), cell)
    assert counts(labels, cell) == expected and expected[1] < expected[0]
    assert counts(lambda x: np.array(labels(x), float), cell) == expected
    found = robustvit.attack(labels, X, Y, "rays", eps=0.25, queries=100)
    assert (hard_model()(found).argmax(1) == Y).sum() == pytest.approx(expected[1], abs=2)


def test_a_function_that_writes_to_its_input_changes_no_image():
    def scaling(x):
        x *= 255
        return numpy_scores(np.asarray(x) / 255)

    before = X.clone()
    assert counts(scaling) == counts(numpy_scores) and torch.equal(X, before)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ["cat"] * len(x), "returns names"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: np.full(len(x), 12), "the label 12"),
    ],
)
def test_a_faulty_function_gets_one_line(function, message):
    with pytest.raises(robustvit.RobustvitError, match=message):
        counts(function)
