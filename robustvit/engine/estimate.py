"""How long a run will take, from the time of a few passes."""

import time
from functools import cache

import numpy as np
import torch

from robustvit.engine.run import Run
from robustvit.engine.runner import Runner
from robustvit.engine.search import is_reduced
from robustvit.progress import duration

# Compiling takes minutes and saves a third of the time. An H100 does this much in about eight.
MIN_FLOPS_FOR_COMPILING = 8e16


def repays_compiling(run: Run) -> bool:
    # Each task counts on the model that does its work, which for transfer is the surrogate.
    flops = sum(
        run.pending(task).sum() * task.weight * task.source.profile.flops for task in run.tasks
    )
    return run.targets[0].device.type == "cuda" and flops >= MIN_FLOPS_FOR_COMPILING


def seconds_per_pass(runner: Runner, reduced: bool, gradient: bool) -> float:
    geometry, chosen = (
        runner.model.preprocessing,
        runner.searching(runner.chosen(reduced, gradient)),
    )
    x = torch.rand(
        max(runner.batch_size // 2, 1), geometry.channels, *geometry.size, device=runner.device
    )
    times = []
    for _ in range(2):  # the first pass warms the caches
        started = time.perf_counter()
        with torch.set_grad_enabled(gradient):
            result = runner(x.requires_grad_(gradient), chosen)[:, 0]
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
            target, False, any(t.source is target and t.job.starts_clean for t in run.tasks)
        )
    for task in run.tasks:
        count, source = run.pending(task).sum(), task.source
        reduced = is_reduced(task.job.attack, source)
        scoring = sum(cost(target, True, False) for target in task.targets if task.job.surrogate)
        seconds = np.zeros(2)
        for at, is_usual in enumerate((True, False)):
            forward, gradient = task.job.passes(len(source.classes), is_usual)
            searching = forward * cost(source, reduced, False) + (
                gradient and gradient * cost(source, reduced, True)
            )
            seconds[at] = count * (searching + scoring)
        totals += seconds
        names = ", ".join(target.model.name for target in task.targets)
        lines.append(f"{names}: {task.job.title}, {count} images, about {duration(seconds[0])}")
    typical, longest = totals
    return [
        *lines,
        f"Estimated time: about {duration(typical)} if the models are undefended, "
        f"and {duration(longest)} if no image is ever fooled.",
    ]
