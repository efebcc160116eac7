from toys import Then, digit_dataset, hard_model, run_cells

import robustvit


def test_fail_under_is_a_gate(command, digits_checkpoint):
    line = f"attack --suite whitebox --only pgd7-16 --target {digits_checkpoint} --fail-under"
    assert command(f"{line} 1")[0] == 0
    status, out, err = command(f"{line} 75")
    assert status == 3 and "pgd7-16" in out and "in pgd7-16, under 75%" in err
    robustvit.evaluate(
        Then(hard_model(), lambda z: 1000 * z),
        digit_dataset(),
        "whitebox",
        only="fgsm-4",
        out="doubted",
    )
    assert "audit flags logit-scale" in command("report doubted --fail-under 1")[2]


def test_a_gate_that_could_be_a_fraction_is_refused(command):
    folder = run_cells("{attack: fgsm, eps: 0.2}").folder
    status, _, err = command("report --fail-under 0.4", folder)
    assert status == 2 and "could mean 40% or 0.4%" in err
    assert [command("report --fail-under", least, folder)[0] for least in ("0.4%", "40%")] == [0, 3]
