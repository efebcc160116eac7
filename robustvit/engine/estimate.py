"""How long a run will take, from the time of a few passes."""

import time
from functools import cache

import torch

from robustvit.engine.run import Run
from robustvit.engine.runner import Runner
from robustvit.progress import duration

# In forward passes of one image. On a large GPU this many take minutes, as compiling does.
LEAST_WORK_FOR_COMPILING = 2_000_000


def repays_compiling(run: Run) -> bool:
    return run.runners[0].device.type == "cuda" and run.work_left() >= LEAST_WORK_FOR_COMPILING


def seconds_per_pass(runner: Runner, precision: str, gradient: bool) -> float:
    geometry = runner.model.preprocessing
    x = torch.rand(runner.batch_size, geometry.channels, *geometry.size, device=runner.device)
    times = []
    for _ in range(2):  # the first pass warms the caches
        started = time.perf_counter()
        with torch.set_grad_enabled(gradient):
            result = runner(x.requires_grad_(gradient), precision, eager=True)[:, 0]
        float((runner.gradient(result, x) if gradient else result).sum())  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times) / len(x)


def describe_plan(run: Run) -> list[str]:
    cost = cache(lambda runner, gradient: seconds_per_pass(runner, run.guard.precision, gradient))
    lines, typical, longest = [], 0.0, 0.0
    for targets, _ in run.groups:
        for target in targets:
            count = run.pending_clean(target).sum()
            lines.append(
                f"{target.model.name}: clean, {count} images, in batches of {target.batch_size}"
            )
            typical = longest = longest + count * cost(target, False)
    for task in run.tasks:
        count = run.pending(task).sum()
        seconds = []
        for usual in (True, False):
            forward, gradient = task.job.passes(len(task.source.classes), usual)
            each = forward * cost(task.source, False) + (
                gradient and gradient * cost(task.source, True)
            )
            seconds.append(count * each)
        typical, longest = typical + seconds[0], longest + seconds[1]
        targets_named = ", ".join(target.model.name for target in task.targets)
        lines.append(
            f"{targets_named}: {task.job.title}, {count} images, about {duration(seconds[0])}"
        )
    return [
        *lines,
        f"Estimated time: about {duration(typical)} if the models are undefended, "
        f"and {duration(longest)} if no image is ever fooled.",
    ]
