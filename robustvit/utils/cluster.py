"""This process's place among torchrun's ranks, and its share of the machine."""

import os
import sys


def rank_and_world() -> tuple[int, int]:
    # Some clusters export RANK to every job. Only torchrun's own variables mean "one of many".
    if "TORCHELASTIC_RUN_ID" not in os.environ and "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def spans_nodes() -> bool:
    """Whether torchrun has started ranks on other machines too."""
    return rank_and_world()[1] > int(os.environ.get("LOCAL_WORLD_SIZE") or sys.maxsize)


def usable_cores() -> int:
    """This rank's share of the cores that Slurm or a container has left it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
