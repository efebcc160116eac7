import pytest
import torch
import torchattacks
from torch.utils.data import TensorDataset
from toys import (
    hard_model,
    held_out_digits,
    run_cells,
    seeded,
)


@pytest.mark.parametrize(
    ("name", "peer"), [("pgd-t", torchattacks.PGD), ("mi-t", torchattacks.MIFGSM)]
)
def test_targeted_attacks_reach_their_goal_at_torchattacks_rate(name, peer):
    model, (x, y) = hard_model(), held_out_digits()
    result = run_cells(
        f"{{attack: {name}, eps: 0.25, step_size: 0.04, steps: 20}}",
        data=TensorDataset(x, y),
    ).rows[1]
    goal = (y + torch.randint(1, 10, y.shape, generator=seeded(0))) % 10
    attack = peer(model, 0.25, 0.04, 20)
    attack.set_mode_targeted_by_label(quiet=True)
    rate = 100 * (model(attack(x, goal)).argmax(1) == goal)[model(x).argmax(1) == y].float().mean()
    assert 20 < rate < 85 and abs(result.target_success - rate) < 9
    assert result.success_rate > result.target_success
