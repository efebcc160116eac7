import torch
from toys import (
    Then,
    digit_dataset,
    hard_model,
)

import robustvit


def test_tf32_is_off_during_a_run_and_back_afterwards():
    seen = set()
    spy = Then(
        hard_model(), before=lambda x: (seen.add(torch.backends.cuda.matmul.allow_tf32), x)[1]
    )
    torch.set_float32_matmul_precision("high")
    try:
        robustvit.evaluate(spy, digit_dataset(), "clean")
        assert (seen, torch.get_float32_matmul_precision()) == ({False}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
