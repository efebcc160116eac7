"""A model is trusted only if an image's outputs depend on that image alone."""

from copy import deepcopy
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Then, clean, digit_dataset, hard_model, held_out_digits, right, table

import robustvit
from robustvit import RobustvitError


def with_layer(layer):
    return nn.Sequential(nn.Flatten(), layer, hard_model())


class Stubborn(nn.BatchNorm1d):
    def train(self, mode=True):
        return self


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_layer(nn.BatchNorm1d(64, track_running_stats=False)),
        lambda: with_layer(Stubborn(64)),
        lambda: with_layer(nn.Softmax(0)),
        lambda: Then(hard_model(), before=lambda x: F.batch_norm(x, None, None, training=True)),
        lambda: Then(hard_model(), before=lambda x: x / x.max()),
        lambda: Then(hard_model(), before=lambda x: x - x.mean() + 0.1 * torch.randn_like(x)),
    ],
    ids=["no statistics", "stays training", "stock", "functional", "batch maximum", "random too"],
)
def test_outputs_that_depend_on_the_batch_are_refused_and_the_model_is_untouched(make, batch_size):
    model = make()
    before = deepcopy(model.state_dict())
    with pytest.raises(RobustvitError, match="would depend on the batch size"):
        clean(model, digit_dataset(), batch_size=batch_size)
    torch.testing.assert_close(model.state_dict(), before)


def test_parts_that_eval_does_not_reach_run_in_evaluation_mode_and_come_back_unchanged():
    hidden = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Dropout(0.5))
    summary = robustvit.evaluate(
        Then(hard_model(), before=lambda x: hidden(x)),
        digit_dataset(100),
        "whitebox",
        only="pgd7-8",
    )
    plain = robustvit.evaluate(hard_model(), digit_dataset(100), "whitebox", only="pgd7-8")
    assert [row.correct for row in summary.rows] == [row.correct for row in plain.rows]
    assert hidden.training and hidden[0].num_batches_tracked == 0 and hidden[0].weight.requires_grad


class Adapting(nn.Module):
    """Keeps a running mean of its input, in a buffer or in a plain attribute."""

    def __init__(self, is_buffer):
        super().__init__()
        self.model = hard_model()
        if is_buffer:
            self.register_buffer("level", torch.zeros(()))
        else:
            self.level = 0.0

    def forward(self, x):
        logits = self.model(x - self.level)
        self.level += 0.1 * (float(x.detach().mean()) - self.level)
        return logits


@pytest.mark.parametrize("is_buffer", [True, False])
def test_state_that_changes_with_use_is_refused_and_put_back(is_buffer):
    model = Adapting(is_buffer)
    with pytest.raises(RobustvitError, match="changes with use: a pass alters its level"):
        clean(model, digit_dataset())
    assert model.level == 0


def test_state_in_a_list_is_refused_and_put_back():
    def remember(x):
        model.history.append(x.mean())
        return x + 0.01 * len(model.history)

    model = Then(hard_model(), before=remember)
    model.history = []
    with pytest.raises(RobustvitError, match="alters its history"):
        clean(model, digit_dataset())
    assert model.history == []


def test_a_hidden_part_that_is_called_through_its_forward_is_reached_too():
    model = Then(hard_model(), before=nn.Dropout(0.5).forward)
    assert clean(model, digit_dataset()).correct == right(hard_model(), *held_out_digits(40))


def test_statistics_that_only_larger_batches_use_are_refused():
    model = Then(hard_model(), before=lambda x: x if len(x) <= 4 else x - 0.9 * x.mean(0))
    with pytest.raises(RobustvitError, match="would depend on the batch size"):
        clean(model, digit_dataset())


def test_a_model_that_changes_only_after_much_use_is_flagged():
    passes = count()
    tiring = Then(hard_model(), lambda z: z if next(passes) < 60 else z.roll(1, 1))
    summary = robustvit.evaluate(tiring, digit_dataset(), "blackbox-query", only="square-100")
    (flag, *_) = (row for row in table(summary.folder / "audit.csv") if row["status"] == "flag")
    assert "other outputs later in the run" in flag["detail"]


def test_a_model_for_one_image_at_a_time_runs_with_a_batch_of_one():
    single = Then(hard_model(), before=lambda x: x.view(1, 64))
    with pytest.raises(RobustvitError, match="give batch_size=1"):
        clean(single, digit_dataset())
    expected = right(hard_model(), *held_out_digits(40))
    assert clean(single, digit_dataset(), batch_size=1).correct == expected
