"""Run a minimum-norm attack's phases in turn, and keep each image's shortest success."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from robustvit.attacks.multi_round import GradientSource, Route
from robustvit.attacks.phases import Phased
from robustvit.attacks.selection import select
from robustvit.evaluation.schedule.attack_result import AttackResult, concatenated
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.evaluation.verify.faults import can_be_robust


def run_phases(
    attack: Phased, batch: CleanBatch, run: Callable[..., Iterator[AttackResult]]
) -> Iterator[AttackResult]:
    """Yields each chosen image once. `run(stepper, batch, route=...)` carries out a phase."""
    source: GradientSource = next(iter(batch.model.gradients.check.sources), "own")
    # Every image takes every step, so whole batches lose nothing, and finish sooner.
    for row in batch.chosen.split(batch.model.slots(reduced=False, gradient=True)):
        clean, order = batch.clean[row], torch.arange(len(row), device=row.device)
        own = (batch.label[row], batch.key[row], batch.logits[row], batch.band[row])
        best, shortest = AttackResult.of(order, clean), clean.new_full((len(row),), torch.inf)
        passes, faults = 0 * row, []
        for stepper, smoothing in attack.phases(len(batch.model.classes)):
            part = CleanBatch(batch.model, clean, *own, order, inputs={"start": best.image})
            found = concatenated(list(run(stepper, part, route=Route(source, smoothing))))
            found = found[found.row.argsort()]
            length = attack.threat.length(found.image - clean).where(found.fooled, torch.inf)
            is_better, shortest = length <= shortest, shortest.minimum(length)
            pairs = zip(vars(found).values(), vars(best).values(), strict=True)
            best = AttackResult(*(select(is_better, new, old) for new, old in pairs))
            passes = passes + found.passes
            faults.append(found.fault)
        # A phase without a gradient is no fault if another had one.
        fault = torch.stack(faults)
        fault = (fault * ~can_be_robust(fault)).amax(0).maximum(fault.amin(0))
        image = select(best.fooled, best.image, clean)
        yield replace(best, row=row, image=image, passes=passes, fault=fault * ~best.fooled)
