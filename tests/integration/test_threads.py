"""The suite runs on one thread, so these tests start the threads that a real run has."""

import threading
import time
from pathlib import Path

import numpy as np
import timm
import torch
from toys import outcome_rows, picture, verdicts

import robustvit
from robustvit.backends import cpu, vit_blocks
from robustvit.data import stream
from robustvit.evaluation.execute import cache_store, export
from robustvit.evaluation.execute.cache_store import CacheStore
from robustvit.runs import outcomes
from robustvit.runs.outcomes import Outcomes, OutcomeStore


def test_a_run_on_several_threads_gives_the_outcomes_and_images_of_one_thread(monkeypatch, threads):
    """The model's tiles, decoding, the cache and saving each have threads of their own."""
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_THREADS", 0)
    monkeypatch.setattr(cpu, "TILE_BYTES_A_CORE", 1)
    for module in (stream, cache_store, export):
        monkeypatch.setattr(module, "usable_cores", lambda: 3)
    for number in range(24):
        picture(Path(f"d/{number}.png"), number, (96, 96))
    options = {"img_size": 32, "depth": 2, "num_classes": 5}
    torch.manual_seed(0)
    target, surrogate = (timm.create_model("deit_tiny_patch16_224", **options) for _ in range(2))
    Path("s.yaml").write_text(
        "cells: [{attack: pgd, eps: 1/255, steps: 3}]\n"
        "transfer: [{attack: mi, eps: 8/255, steps: 2}]"
    )
    workers, forward = set(), vit_blocks._Block.forward

    def watched(*arguments):
        workers.add(threading.get_ident())
        return forward(*arguments)

    monkeypatch.setattr(vit_blocks._Block, "forward", watched)
    runs = []
    for count in (1, 3):
        threads(count)
        monkeypatch.setenv("ROBUSTVIT_CACHE", f"cache-{count}")
        settings = {"size": 32, "precision": "bf16", "save_adversarial": f"saved-{count}"}
        summary = robustvit.evaluate(target, "d", "s.yaml", surrogates=surrogate, **settings)
        pictures = [path.read_bytes() for path in sorted(Path(f"saved-{count}").rglob("*.png"))]
        runs.append((verdicts(summary.folder), pictures))
    assert runs[0] == runs[1] and len(pictures) == 48 and len(workers) >= 3
    assert [listing.images for listing in CacheStore().listings()] == [24]


def test_the_background_flush_loses_and_repeats_no_outcome(monkeypatch, tmp_path):
    monkeypatch.setattr(outcomes, "SHARD_SECONDS", 0.002)
    store, writers = OutcomeStore(tmp_path, list(map(str, range(300)))), set()
    flush = store.flush
    monkeypatch.setattr(store, "flush", lambda: (writers.add(threading.get_ident()), flush()))
    for index in range(300):
        store.record(Outcomes("t", "c", np.array([index]), {"robust": np.array([True])}))
        time.sleep(0.005 * (index % 10 == 0))
    store.flush()
    assert [row["index"] for row in outcome_rows(tmp_path)] == list(range(300)) and len(writers) > 1
