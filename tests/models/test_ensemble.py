import pytest
import torch
from toys import (
    Then,
    digit_dataset,
    hard_model,
    run_cells,
)

import robustvit
from robustvit import RobustvitError


def test_the_ensemble_is_attacked_through_the_mean_of_its_members_logits():
    members = [hard_model(), Then(hard_model(), before=torch.square)]
    options = {
        "model": Then(hard_model(), before=torch.sqrt),
        "data": digit_dataset(100),
        "eps": 0.2,
    }
    together = robustvit.evaluate(
        suite="transfer-strong", surrogates=members, only="ensemble/mi*", **options
    )
    by_hand = Then(torch.nn.Identity(), lambda x: (members[0](x) + members[1](x)) / 2)
    alone = robustvit.evaluate(suite="transfer-strong", surrogates=by_hand, only="*/mi*", **options)
    assert 0 < together.rows[1].correct == alone.rows[1].correct < together.rows[0].correct
    with pytest.raises(RobustvitError, match="belongs under transfer"):
        run_cells("{attack: bsr, eps: 0.1}")
