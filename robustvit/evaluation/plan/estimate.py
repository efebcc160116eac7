"""How long a run will take, from the time of a few passes."""

import time
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Estimate:
    """Times are pairs: if the models are undefended, and if no image is ever fooled."""

    images: int
    # One for each job.
    lines: list[str]
    on_targets: np.ndarray
    # Crafting for transfer, which any number of targets share.
    on_surrogates: np.ndarray
    # Whether some are yet to be fitted, which the times leave out.
    lacks_surrogates: bool

    def seconds(self, copies: int = 1) -> np.ndarray:
        """For that many times the targets."""
        return copies * self.on_targets + self.on_surrogates

    def __str__(self) -> str:
        typical, longest = map(duration, self.seconds())
        total = (
            f"Estimated time: about {typical} if the models are undefended, "
            f"and {longest} if no image is ever fooled."
        )
        return "\n".join([*self.lines, total])


def estimate_time(backlog: Backlog, images: int, lacks_surrogates: bool) -> Estimate:
    seconds, lines = cache(_seconds_per_pass), []
    totals, shared = np.zeros((2, 2))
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
        times = count * (passes @ each + scoring)
        crafting = count * passes @ each * job.is_transfer
        totals, shared = totals + times - crafting, shared + crafting
        names = ", ".join(target.name for target in job.targets)
        lines.append(f"{names}: {job.title}, {count} images, about {duration(times[0])}")
    return Estimate(images, lines, totals, shared, lacks_surrogates)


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
