"""Kills, full disks, damaged files and hard limits. Nothing finished is lost or passed off."""

import csv
import errno
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import ended, frequent_shards, little_memory, no_network, no_privileges
from toys import DIGIT_SHAPE, Then, digit_dataset, digit_folders, hard_model, outcome_rows, verdicts

import robustvit
from robustvit import RobustvitError
from robustvit.analysis.summary import Summary
from robustvit.runs import outcomes
from robustvit.utils.files import atomic_write

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
ATTACK = (
    "attack --suite whitebox --suite blackbox-query --target toys:stored_model --data digits "
    "--channels 1 --input-size 8 --eps 0.15 --only fgsm*,pgd*,square-50-* --limit 40 --batch-size 4"
)


@pytest.fixture(autouse=True)
def weights_file(own_folder):
    torch.save(hard_model().state_dict(), "weights.pt")


def table(folder):
    path = Path(folder, "results.csv")
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def test_fifty_kills_at_random_moments_change_no_outcome(fork):
    def start(folder):
        return fork(f"{ATTACK} --out {folder}", frequent_shards)

    assert ended(start("warm"))[0] == 0
    began = time.monotonic()
    assert ended(start("unbroken"))[0] == 0
    whole, draws = time.monotonic() - began, random.Random(0)

    def check(folder):
        assert outcome_rows(Path(folder)) == outcome_rows(Path("unbroken"))
        assert table(folder) == table("unbroken")

    kills = folders = part_done = 0
    while kills < 50 or part_done < 10:  # on a busy machine, many fall in the start-up
        folder, shards = f"run{folders}", set(Path().glob("run*/outcomes/*.parquet"))
        process = start(folder)
        process.join(draws.uniform(0, whole * (0.7 + kills / 200)))
        process.kill()
        status, output = ended(process)
        if status == 0:
            check(folder)
            folders += 1
            continue
        assert status == -signal.SIGKILL, output
        kills += 1
        part_done += shards < set(Path().glob("run*/outcomes/*.parquet"))
        for row in table(folder):
            assert row in table("unbroken") or (row["complete"], row["accuracy"]) == ("False", "")
    assert ended(start(f"run{folders}"))[0] == 0
    check(f"run{folders}")


def test_ctrl_c_saves_and_a_second_run_is_turned_away_meanwhile(fork):
    first = fork(f"{ATTACK} --limit 300 --out run", frequent_shards)
    while not list(Path().glob("run/outcomes/*.parquet")):
        assert first.is_alive()
        time.sleep(0.01)
    os.kill(first.pid, signal.SIGSTOP)
    status, output = ended(fork(f"{ATTACK} --limit 300 --out run", log="second"), "second")
    assert status == 1 and "another run is writing" in output
    os.kill(first.pid, signal.SIGINT)
    os.kill(first.pid, signal.SIGCONT)
    status, output = ended(first)
    assert status == 130 and "Traceback" not in output
    assert "unfinished" in Path("run/report.md").read_text()


def test_ctrl_c_while_a_class_is_being_defined_is_an_interruption_too(command, monkeypatch):
    class Interrupting:
        def __set_name__(self, owner, name):
            raise KeyboardInterrupt

    def importing(**settings):
        type("Plugin", (), {"field": Interrupting()})

    monkeypatch.setattr("robustvit.training.train.train", importing)
    status, _, log = command("train")
    assert status == 130 and "Interrupted" in log


def test_what_a_kill_left_half_written_is_cleared_away_by_the_next_run():
    writing = atomic_write(Path("ckpt.pt"))
    writing.__enter__()
    (draft,) = Path().glob(".*.tmp")
    robustvit.train(steps=1, depth=1)
    assert not draft.exists()


def test_outcomes_reach_the_disk_although_no_further_one_comes(monkeypatch):
    monkeypatch.setattr(outcomes, "SHARD_SECONDS", 0.3)
    ledger = outcomes.OutcomeStore(Path("run"), ["a"])
    ledger.record(outcomes.Outcomes("t", "c", np.arange(1), {"robust": np.array([True])}))
    for _ in range(1000):
        if list(Path().glob("run/outcomes/*.parquet")):
            break
        time.sleep(0.01)
    assert [row["robust"] for row in outcome_rows(Path("run"))] == [True]


@pytest.mark.parametrize("writes", [0, 4, 12, 30])
def test_a_full_disk_stops_in_one_line_and_keeps_what_was_written(command, monkeypatch, writes):
    monkeypatch.setattr(outcomes, "SHARD_SECONDS", 0)
    line, left = f"{ATTACK} --limit 20 --out", iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, out, err = command(f"{line} run")
    assert (status, out) == (1, "") and "No space left" in err.splitlines()[-1]
    assert not any(row["accuracy"] for row in table("run")) and not list(Path().rglob("*.tmp"))
    assert ("already has" in command(f"{line} run")[2]) == (writes > 10)
    command(f"{line} roomy")
    assert verdicts(Path("run")) == verdicts(Path("roomy"))


def test_no_damaged_byte_of_a_shard_changes_a_figure():
    expected = robustvit.evaluate(
        hard_model(), digit_dataset(), "whitebox", only="fgsm*", eps=0.1, out="run"
    )
    (shard,) = Path("run/outcomes").iterdir()
    whole, noticed = shard.read_bytes(), 0
    for at in range(0, len(whole), 7):
        shard.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        rows = Summary([Path("run")]).rows
        assert all(row in expected.rows or not row.complete for row in rows), at
        noticed += not rows[0].complete
    assert noticed > 50


@on_linux
def test_read_only_folders_are_read_and_refused_for_writing(fork, tmp_path):
    data = digit_folders(tmp_path / "shelf/data", range(1300, 1320))
    line = "attack --suite clean --target toys:stored_model --channels 1 --input-size 8"
    assert ended(fork(f"{line} --data {data} --out shelf/run"))[0] == 0
    for path in (tmp_path / "shelf", *(tmp_path / "shelf").rglob("*")):
        path.chmod(0o555)
    for allowed in (f"{line} --data {data}", "report shelf/run"):
        assert ended(fork(allowed, no_privileges))[0] == 0
    for refused in (f"{line} --data {data} --out shelf/new", "train --out shelf/ckpt.pt"):
        status, output = ended(fork(refused, no_privileges))
        assert status == 1 and output.endswith("Permission denied; choose another --out\n")


def test_without_a_network_only_a_download_fails_and_in_one_line(fork):
    assert ended(fork(f"{ATTACK} --limit 4", no_network))[0] == 0
    status, output = ended(fork("eval --target resnet18 --data digits", no_network))
    assert status == 1 and "Traceback" not in output
    assert output.splitlines()[-1].startswith("Error: cannot download resnet18")


def alias_bomb():
    levels = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12))
    return "k0: &k0 [x]\n" + "\n".join(levels)


def huge_file(path, size):
    with Path(path).open("wb") as stream:
        stream.truncate(size)


@on_linux
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: Image.new("1", (13_000, 13_000)).save("d/0/x.png"), "80,000,000 pixels"),
        (lambda: Path("d/0/x.ppm").write_bytes(b"P6 90000 90000 255 "), "80,000,000 pixels"),
        (lambda: huge_file("d/0/x.jpg", 3 << 30), "limit of 1 GiB"),
        (lambda: huge_file("d/labels.csv", 3 << 30), "larger than the limit"),
        (lambda: huge_file("s.yaml", 3 << 30), "limit of 256 KiB"),
        (lambda: Path("s.yaml").write_text(alias_bomb()), "aliases expand past the limit"),
        (lambda: Path("checkpoints.yaml").write_text("a: " + "{a: " * 50_000), "nested deeper"),
    ],
    ids=range(7),
)
def test_input_past_a_limit_is_refused_under_a_memory_cap(fork, tmp_path, write, cause):
    digit_folders(tmp_path / "d", range(10))
    Path("s.yaml").write_text("cells: []")
    write()
    line = "attack --suite s.yaml --target toys:stored_model --channels 1 --input-size 8 --data d"
    status, output = ended(fork(line, little_memory))
    assert status == 1 and cause in output and len(output.splitlines()) == 1


def test_all_unreadable_images_are_named_at_once_and_left_out_only_on_request(command, tmp_path):
    data = digit_folders(tmp_path / "d", range(1300, 1340))
    (data / "3/empty.png").touch()
    (data / "5/gone.png").symlink_to("nowhere")
    model = "--target toys:stored_model --channels 1 --input-size 8"
    for line in (f"attack --suite clean {model}", f"eval {model}", "train --epochs 1"):
        status, _, err = command(f"{line} --data d")
        assert status == 1 and "--skip-unreadable" in err
        assert line.startswith("train") or ("3/empty.png" in err and "5/gone.png" in err)
        status, out, err = command(f"{line} --data d --skip-unreadable")
        assert status == 0 and "3/empty.png" in out + err and "5/gone.png" in out + err
    (report,) = Path().glob("reports/*/report.md")
    assert "n = 40 images" in report.read_text() and "2 unreadable" in report.read_text()


def test_an_image_that_goes_bad_during_a_run_costs_no_other_images_work(command, tmp_path):
    data = digit_folders(tmp_path / "d", range(1300, 1400))
    last = sorted(data.glob("9/*.png"))[-1]
    Path("vandal.py").write_text(
        "import pathlib, toys\n"
        "def spoil(x):\n"
        f"    if x.requires_grad and (path := pathlib.Path('{last}')).exists():\n"
        "        path.write_bytes(b'spoilt')\n"
        "    return x\n"
        "def model():\n"
        "    return toys.Then(toys.hard_model(), before=spoil)\n"
    )
    line = (
        "attack --suite whitebox --only pgd7* --eps 0.15 --batch-size 2 --data d "
        "--target vandal:model --channels 1 --input-size 8"
    )
    status, _, err = command(line)
    assert status == 1 and f"9/{last.name} is not a readable image" in err
    (stopped,) = Path("reports").iterdir()
    assert "unfinished (99 of 100)" in (stopped / "report.md").read_text()
    last.unlink()
    status, out, err = command(line)
    assert status == 0 and "Took 198 outcomes" in err and "n = 99 images" in out
    command(f"{line} --out fresh")
    (mended,) = set(Path("reports").iterdir()) - {stopped}
    assert outcome_rows(mended) == outcome_rows(Path("fresh"))


def test_only_outcomes_of_the_same_image_label_and_model_are_reused(tmp_path, caplog):
    caplog.set_level("INFO", "robustvit")
    data = digit_folders(tmp_path / "d", range(1300, 1340))

    def run(out, model=None, **options):
        target = Then(model or hard_model())
        return robustvit.evaluate(
            target, data, "whitebox", only="pgd7*", eps=0.15, out=out, **DIGIT_SHAPE | options
        )

    run("first")
    edited, relabelled = (next(data.glob(f"{digit}/*.png")) for digit in "12")
    Image.open(edited).rotate(90).save(edited)
    rows = [f"{p.name},{7 if p == relabelled else p.parent.name}" for p in data.glob("*/*.png")]
    (data / "labels.csv").write_text("\n".join(rows))
    with pytest.raises(RobustvitError, match='reuse="first"'):
        run("first")
    run("second", reuse="first")
    assert "Took 76 outcomes" in caplog.text
    assert verdicts(Path("second")) == verdicts(run("fresh").folder)
    for change in ({"seed": 1}, {"model": Then(hard_model(), torch.tanh)}):
        with pytest.raises(RobustvitError, match='reuse="first" holds a run with'):
            run("third", reuse="first", **change)


def test_transfer_from_a_surrogate_in_another_class_order_is_not_reused(tmp_path):
    data = digit_folders(tmp_path / "d", range(1300, 1340))

    def run(classes, **options):
        surrogate = robustvit.load(hard_model(), classes=list(classes), **DIGIT_SHAPE)
        options |= {"suite": "blackbox-transfer", "only": "*/mi", "surrogates": surrogate}
        return robustvit.evaluate(Then(hard_model()), data, **options, **DIGIT_SHAPE)

    run("1023456789", out="swapped")
    with pytest.raises(RobustvitError, match="another order of classes"):
        run("0123456789", reuse="swapped")
