import re
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
from torch.utils.data import TensorDataset
from toys import digits, read_checkpoint, table

import robustvit
from robustvit import RobustvitError
from robustvit.training.trainer import Trainer

TINY = {"steps": 60, "embed_dim": 16, "depth": 1, "num_heads": 2, "learning_rate": 1e-2}
QUICK = TINY | {"suite": "whitebox", "only": "fgsm-16", "limit": 100, "out": "run"}
LINE = "compare --suite whitebox --only fgsm-16 --limit 100 --out run " + " ".join(
    f"--set {name}={value}" for name, value in TINY.items()
)


def test_it_states_its_cost_first_and_ends_in_one_table_of_two_groups(command):
    status, out, log = command(f"{LINE} --seeds 2 --eta 1")
    assert status == 0 and log.index("4 of 4 models will take about") < log.index("Model 1 of 4")
    assert log.index("Attacks on n = 100 images") < log.index("Model 1 of 4")
    found = {
        (row["target"], row["cell"]): float(row["accuracy"]) for row in table("run/results.csv")
    }
    plain, jigsaw = (
        [found[f"{name}-seed{seed}.pt", "fgsm-16"] for seed in (0, 1)]
        for name in ("plain", "jigsaw")
    )
    texts = (f"{mean(each):.1f} ± {stdev(each):.1f}" for each in (plain, jigsaw))
    assert re.search(r"Cell +plain +jigsaw +jigsaw − plain\n", out) and "over 2 seeds" in " ".join(
        out.split()
    )
    assert re.search("fgsm-16 +{} +{} ".format(*texts), out)
    assert re.search("jigsaw (and plain are not distinguishable|is (better|worse) than plain)", out)
    row = table("run/comparisons.csv")[-1]
    assert float(row["difference"]) == pytest.approx(mean(jigsaw) - mean(plain))

    alone = robustvit.train(jigsaw=True, eta=1, seed=1, **TINY)
    torch.testing.assert_close(alone.model, read_checkpoint("run/jigsaw-seed1.pt")["model"])
    assert read_checkpoint("run/plain-seed1.pt")["jigsaw"] is None


def test_the_same_call_resumes_and_more_seeds_extend_it(monkeypatch):
    step = Trainer.step

    def interrupted(self, number, stream):
        if self.recipe.loss.jigsaw and number == 30:
            raise KeyboardInterrupt
        return step(self, number, stream)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", interrupted)
        robustvit.compare(seeds=1, **QUICK)
    written = Path("run/plain-seed0.pt").stat().st_mtime_ns
    assert robustvit.compare(seeds=1, **QUICK).conclusions.comparisons[0].over == "images"
    shards = set(Path("run/outcomes").iterdir())
    extended = robustvit.compare(seeds=2, **QUICK)
    assert extended.complete and extended.conclusions.comparisons[0].over == "seeds"
    assert Path("run/plain-seed0.pt").stat().st_mtime_ns == written
    assert shards < set(Path("run/outcomes").iterdir())
    # Another sample, or fewer seeds, gets a report of its own from the same checkpoints.
    wider = robustvit.compare(seeds=2, **QUICK | {"limit": 120})
    fewer = robustvit.compare(seeds=1, **QUICK)
    assert (wider.n, wider.folder) == (120, Path("run/n120-seed0"))
    assert fewer.conclusions.targets == ["plain-seed0.pt", "jigsaw-seed0.pt"]
    assert Path("run/plain-seed0.pt").stat().st_mtime_ns == written


@pytest.mark.parametrize(("mask_ratio", "pieces"), [(0, 16), (0.75, 4)])
def test_matching_compute_lengthens_the_plain_run_by_the_share_of_pieces(
    capsys, mask_ratio, pieces
):
    # So wide and deep that the linear layers of the blocks are nearly all of the work.
    large = QUICK | {"embed_dim": 128, "depth": 12, "steps": 100, "batch_size": 2}
    robustvit.compare(match="compute", mask_ratio=mask_ratio, dry_run=True, seeds=1, **large)
    steps = re.search(r"gets 100 steps, and the plain one (\d+)", capsys.readouterr().out)[1]
    assert int(steps) == pytest.approx(100 * (1 + (pieces + 1) * 12 / (17 * 11)), rel=0.03)
    assert not Path("run").exists()


def test_images_in_memory_are_attacked_only_where_they_were_held_out():
    x, y = digits()
    options = QUICK | {"limit": None, "recipe": "digits", "match": "compute"}
    results = robustvit.compare(TensorDataset(x[:500], y[:500]), seeds=1, **options)
    plain, jigsaw = (read_checkpoint(f"run/{name}-seed0.pt") for name in ("plain", "jigsaw"))
    assert results.n == plain["training"]["test"]["n"] == 50
    assert results["plain-seed0.pt", "clean"].accuracy == pytest.approx(
        plain["training"]["test"]["top1"]
    )
    assert plain["training"]["step"] > jigsaw["training"]["step"] == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"suite": "whitebocks"}, "did you mean whitebox"),
        ({"only": "nothing"}, "nothing"),
        ({"eps": "eight"}, "eight"),
        ({"mask_ratio": 1}, "mask_ratio"),
        ({"pretext": True}, "pretext"),
        ({"jigsaw": True}, "with it and without"),
        ({"eta": 0}, "would be the plain one"),
        ({"seeds": 0}, "1 or more"),
        ({"match": "time"}, "time"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_any_training(change, message):
    with pytest.raises(RobustvitError, match=message):
        robustvit.compare(**QUICK | change)
    assert not Path("run").exists()


def test_another_experiments_last_checkpoint_is_noticed_before_the_first_is_trained():
    robustvit.train(jigsaw=True, seed=2, out="run/jigsaw-seed2.pt", **TINY | {"steps": 1})
    with pytest.raises(RobustvitError, match=r"jigsaw-seed2\.pt belongs to a run with other steps"):
        robustvit.compare(**QUICK)
    assert not Path("run/plain-seed0.pt").exists()


def test_the_demo_fits_a_terminal(command):
    status, out, _ = command("demo")
    assert status == 0 and "difference" in out and "flag" not in out.lower()
    assert len(out.splitlines()) <= 24 and max(map(len, out.splitlines())) <= 80
