from pathlib import Path

import pytest
import torch
import torchattacks
from torch.utils.data import TensorDataset
from toys import (
    Then,
    digit_dataset,
    hard_model,
    held_out_digits,
    right,
    run_cells,
)

import robustvit


def test_the_replica_scores_plain_top1_on_the_returned_image_as_the_authors_script_does():
    x, y = held_out_digits(200)
    y = torch.cat([y[:20].roll(1), y[20:]])
    Path("s.yaml").write_text(
        "whitebox_figure: top1\ncells: [{id: a, attack: bim, eps: 0.2, steps: 3, step_size: 0.2}]"
    )
    wavy = Then(hard_model(), before=lambda x: x + 0.03 * (40 * x).sin())
    row = robustvit.evaluate(wavy, TensorDataset(x, y), "s.yaml").rows[1]
    expected = right(wavy, torchattacks.BIM(wavy, 0.2, 0.2, 3)(x, y), y)
    assert row.top1 == pytest.approx(expected / 2, abs=0.5)
    any_point = run_cells(
        "{attack: bim, eps: 0.2, steps: 3, step_size: 0.2}", wavy, TensorDataset(x, y)
    )
    assert any_point.rows[1].correct < expected - 1
    replica = robustvit.evaluate(
        hard_model(), digit_dataset(), "paper-replica", only="pgd5-4,cw-10"
    )
    assert [cell["figure"] for cell in replica.cells.values()] == ["robust", "top1", "robust"]
