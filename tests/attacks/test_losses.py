import pytest
import torch
import torch.nn.functional as F
from toys import (
    Then,
    hard_model,
    held_out_digits,
    run_attack,
    seeded,
)

from robustvit.attacks.losses import log_odds
from robustvit.attacks.pgd import PGD


def test_log_odds_has_the_direction_of_cross_entropy():
    logits = torch.randn(20, 7, generator=seeded(0), dtype=torch.float64, requires_grad=True)
    label = torch.arange(20) % 7
    ours, theirs = log_odds(logits, label), F.cross_entropy(logits, label, reduction="none")
    assert torch.allclose(F.softplus(ours), theirs)
    gradients = [torch.autograd.grad(loss.sum(), logits)[0] for loss in (ours, theirs)]
    assert torch.allclose(F.cosine_similarity(*gradients), torch.ones(20, dtype=torch.float64))


@pytest.mark.parametrize(
    "after",
    [lambda z: 1000 * z, lambda z: z.softmax(1), torch.sigmoid],
    ids=["x1000", "softmax", "sigmoid"],
)
def test_saturated_outputs_do_not_hide_errors(after):
    x, y = held_out_digits()
    plain = run_attack(PGD(eps=0.15, steps=20, step_size=0.02), hard_model(), x, y)
    found = run_attack(PGD(eps=0.15, steps=20, step_size=0.02), Then(hard_model(), after), x, y)
    assert not found.fault.any()
    # Huge logits turn the loss into the plain margin, which PGD climbs a little less well.
    assert found.fooled.sum() >= 0.9 * plain.fooled.sum()
