"""How long a run will take, from the time of a few passes."""

import time
from functools import cache

import numpy as np
import torch

from robustvit.engine.run import Run
from robustvit.engine.runner import Runner
from robustvit.progress import duration

# Compiling takes minutes and saves a part of the time, so shorter runs would lose by it.
LEAST_SECONDS_FOR_COMPILING = 300


def repays_compiling(run: Run) -> bool:
    target = run.targets[0]
    if target.device.type != "cuda" or not run.work_left():
        return False
    each = seconds_per_pass(target, run.guard.precision, gradient=False)
    return run.work_left() * each >= LEAST_SECONDS_FOR_COMPILING


def seconds_per_pass(runner: Runner, precision: str, gradient: bool) -> float:
    geometry = runner.model.preprocessing
    x = torch.rand(
        max(runner.batch_size // 2, 1), geometry.channels, *geometry.size, device=runner.device
    )
    times = []
    for _ in range(2):  # the first pass warms the caches
        started = time.perf_counter()
        with torch.set_grad_enabled(gradient):
            result = runner(x.requires_grad_(gradient), precision, eager=True)[:, 0]
        float((runner.gradient(result, x) if gradient else result).sum())  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times) / len(x)


def describe_plan(run: Run) -> list[str]:
    cost, lines, totals = cache(seconds_per_pass), [], np.zeros(2)
    for target in run.targets:
        count = run.pending_clean(target).sum()
        lines.append(
            f"{target.model.name}: clean, {count} images, in batches of {target.batch_size}"
        )
        totals += count * cost(
            target, "fp32", any(t.source is target and t.job.starts_clean for t in run.tasks)
        )
    for task in run.tasks:
        count, source = run.pending(task).sum(), task.source
        precision = "fp32" if task.job.is_always_fp32 else run.guard.precision
        # Transfer is scored, and a reduced search verified, by one more fp32 pass.
        is_checked = task.job.surrogate is not None or precision != "fp32"
        checking = is_checked * sum(cost(target, "fp32", False) for target in task.targets)
        seconds = np.zeros(2)
        for at, is_usual in enumerate((True, False)):
            forward, gradient = task.job.passes(len(source.classes), is_usual)
            searching = forward * cost(source, precision, False) + (
                gradient and gradient * cost(source, precision, True)
            )
            seconds[at] = count * (searching + checking)
        totals += seconds
        names = ", ".join(target.model.name for target in task.targets)
        lines.append(f"{names}: {task.job.title}, {count} images, about {duration(seconds[0])}")
    typical, longest = totals
    return [
        *lines,
        f"Estimated time: about {duration(typical)} if the models are undefended, "
        f"and {duration(longest)} if no image is ever fooled.",
    ]
