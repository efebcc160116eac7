"""What a container or a cluster does to a run, reproduced with local processes."""

import multiprocessing
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from processes import ended
from toys import held_out_digits, png

import robustvit
from robustvit.data.readers import parquet
from robustvit.training import loader as feed

TRAIN = "train --recipe digits --set steps=4 --set embed_dim=8 --set depth=1 --set num_heads=2"


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def no_shared_memory():
    """A worker may grow no file, which is how shared memory is claimed."""
    multiprocessing.set_start_method("fork", force=True)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    feed._leave_signals_to_the_trainer = lambda worker: limit()


def no_compiler():
    import torch._inductor.config

    torch._inductor.config.cpp.cxx = ("/no/compiler",)


def test_workers_without_shared_memory_train_the_same_weights(fork):
    assert ended(fork(f"{TRAIN} --workers 0 --out alone.pt"))[0] == 0
    status, output = ended(fork(f"{TRAIN} --workers 2 --out piped.pt", no_shared_memory))
    assert status == 0, output
    torch.testing.assert_close(weights("piped.pt"), weights("alone.pt"))


def test_a_node_that_finishes_first_stays_until_the_others_have(fork):
    line = "attack --suite clean --target toys:hard_model --data digits --out run"
    node = {"LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    head = fork(line, RANK="0", **node)
    while not list(Path("run").glob("outcomes/*.parquet")) and head.is_alive():
        time.sleep(0.1)
    head.join(2)
    assert head.is_alive()  # although the other node has not even begun
    assert ended(fork(line, log="other", RANK="1", **node), "other")[0] == ended(head)[0] == 0


def noting_unpacking():
    images = parquet.Shard.images

    def slowly(shard):
        with Path("unpacked").open("a") as stream:
            print(shard.path.name, file=stream)
        time.sleep(1)
        return images(shard)

    parquet.Shard.images = slowly


def test_of_several_ranks_one_unpacks_each_file(fork):
    x, y = held_out_digits(40)
    Path("d").mkdir()
    for name, rows in (("val-0", slice(20)), ("val-1", slice(20, 40))):
        pq.write_table(
            pa.table({"image": list(map(png, x[rows])), "label": y[rows].numpy()}),
            f"d/{name}.parquet",
        )
    line = "attack --suite clean --target toys:hard_model --data d --out run"
    ranks = [
        fork(line, noting_unpacking, log=f"log{r}", LOCAL_RANK=str(r), RANK=str(r), WORLD_SIZE="3")
        for r in range(3)
    ]
    assert [ended(rank, f"log{r}")[0] for r, rank in enumerate(ranks)] == [0, 0, 0]
    assert sorted(Path("unpacked").read_text().split()) == ["val-0.parquet", "val-1.parquet"]


def test_training_without_a_compiler_goes_on_eagerly(fork, tmp_path):
    empty_cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    status, output = ended(fork(f"{TRAIN} --compile", no_compiler, **empty_cache))
    assert status == 0 and "going on without it" in output and "Traceback" not in output, output
    assert robustvit.load("ckpt.pt").unfinished is False


@pytest.mark.parametrize("closing", [">&-", ">&- 2>&-"])
def test_a_closed_stdout_loses_nothing(closing):
    example = Path(__file__).parents[2] / "reports" / "example"
    line = f"{sys.executable} -m robustvit report {example} --fail-under 99 {closing}"
    assert subprocess.run(["sh", "-c", line]).returncode == 3
