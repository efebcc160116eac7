from pathlib import Path

from toys import Then, digit_dataset, hard_model

import robustvit


def test_targets_stand_side_by_side_with_their_difference(command):
    targets = [hard_model(), Then(hard_model(), before=lambda x: x**3)]
    summary = robustvit.evaluate(
        targets, digit_dataset(50), "whitebox", only="fgsm*", eps=0.1, out="run"
    )
    first, second = (summary[name, "fgsm-0.1"].accuracy for name in ("Sequential", "Then"))
    assert first != second
    assert f"| FGSM | difference | {second - first:+.1f} (" in command("report run")[1]
    header = Path("run/results.csv").read_text().splitlines()[0]
    assert header.startswith(
        "target,cell,attack,surrogate,norm,eps,steps,n,correct,accuracy,ci_low,ci_high"
    )
