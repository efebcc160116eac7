import torch
from toys import (
    Then,
    digit_dataset,
    hard_model,
    verdicts,
)

import robustvit


def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing():
    calls = []

    def scarce(x):
        calls.append(len(x))
        if len(calls) > 12 and len(x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    options = {"eps": 0.15, "batch_size": 16}
    squeezed = robustvit.evaluate(
        Then(hard_model(), before=scarce), digit_dataset(150), "whitebox", **options
    )
    roomy = robustvit.evaluate(Then(hard_model()), digit_dataset(150), "whitebox", **options)
    assert calls[-1] <= 4
    assert verdicts(squeezed.folder) == verdicts(roomy.folder)
