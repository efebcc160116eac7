"""How long a run will take, from the time of a few passes."""

import time
from functools import cache

import numpy as np
import torch

from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.backlog import Backlog
from robustvit.evaluation.schedule.search import is_reduced
from robustvit.utils.progress import duration

# Compiling takes minutes and saves a third of the time. An H100 does this much in about eight.
MIN_FLOPS_FOR_COMPILING = 8e16


def repays_compiling(backlog: Backlog) -> bool:
    flops = sum(backlog.of_job(j).sum() * j.cost * j.source.profile.flops for j in backlog.jobs)
    return backlog.targets[0].device.type == "cuda" and flops >= MIN_FLOPS_FOR_COMPILING


def describe_plan(backlog: Backlog) -> list[str]:
    """A line for each job, then the estimated time."""
    seconds, lines, totals = cache(_seconds_per_pass), [], np.zeros(2)
    for target in backlog.targets:
        count = backlog.clean(target).sum()
        lines.append(
            f"{target.name}: clean, {count} images, in batches of {target.batch_size.images}"
        )
        gradient = any(job.source is target and job.starts_clean for job in backlog.jobs)
        totals += count * seconds(target, False, gradient)
    for job in backlog.jobs:
        count, reduced = backlog.of_job(job).sum(), is_reduced(job.attack, job.source)
        scoring = sum(seconds(target, True, False) for target in job.targets if job.is_transfer)
        passes = np.array([job.passes(typical=True), job.passes(typical=False)])
        each = [seconds(job.source, reduced, g) for g in (False, bool(passes[:, 1].any()))]
        totals += (times := count * (passes @ each + scoring))
        names = ", ".join(target.name for target in job.targets)
        lines.append(f"{names}: {job.title}, {count} images, about {duration(times[0])}")
    return [
        *lines,
        f"Estimated time: about {duration(totals[0])} if the models are undefended, "
        f"and {duration(totals[1])} if no image is ever fooled.",
    ]


def _seconds_per_pass(model: PreparedModel, reduced: bool, gradient: bool) -> float:
    chosen = model.gradients.for_search(model.passes.select(reduced, gradient))
    rows, shape = max(model.batch_size.images // 2, 1), model.preprocessing
    x, times = torch.rand(rows, shape.channels, *shape.size, device=model.device), []
    for _ in range(2):  # the first pass warms the caches
        started = time.perf_counter()
        with torch.set_grad_enabled(gradient):
            result = model(x.requires_grad_(gradient), chosen)[:, 0]
        float((model.gradient(result, x) if gradient else result).sum())  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times) / rows
