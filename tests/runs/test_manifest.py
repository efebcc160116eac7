"""A damaged or mixed-up run folder is noticed."""

import json
import shutil
from pathlib import Path

import pytest
from toys import Then, digit_dataset, hard_model

import robustvit
from robustvit.errors import RobustvitError


def test_another_runs_shards_and_dangling_names_are_noticed(command):
    for out, power in (("a", 1), ("b", 3)):
        model = Then(hard_model(), before=lambda x, power=power: x**power)
        robustvit.evaluate(
            model, digit_dataset(100), "whitebox", only="fgsm-16", out=out, allow_chance=True
        )
    shutil.copytree("b/outcomes", "a/outcomes", dirs_exist_ok=True)
    assert "contradict each other" in command("report a")[2]
    manifest = json.loads(Path("b/manifest.json").read_text())
    del manifest["cells"]["fgsm-16"]
    Path("b/manifest.json").write_text(json.dumps(manifest))
    assert "damaged at fgsm-16" in command("report b")[2]


@pytest.mark.parametrize("n", [7, 90, None])
def test_a_manifest_with_a_wrong_count_is_named_and_repaired(command, n):
    def run():
        return robustvit.evaluate(
            hard_model(), digit_dataset(), "whitebox", only="fgsm-4", out="run"
        )

    expected, path = run().rows, Path("run/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["data"]["n"] = n
    path.write_text(json.dumps(manifest))
    status, _, err = command("report run")
    assert status == 1 and ("repairs that" if n else "damaged at data.n") in err
    if n:
        assert run().rows == expected and len(list(Path("run/outcomes").iterdir())) == 1
    path.unlink()
    with pytest.raises(RobustvitError, match="restore that file to keep them"):
        run()
