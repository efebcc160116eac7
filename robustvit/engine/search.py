"""Run an attack's stages over the images that are left, and verify what they find."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from robustvit.attacks.base import Attack, Stage, Stepper, WholeBatch
from robustvit.engine.rows import (
    BAD_OUTPUT,
    Found,
    Rows,
    is_usable,
    regrouped,
)
from robustvit.engine.runner import Runner
from robustvit.engine.scheduler import Scheduler
from robustvit.engine.whole_batch import run_whole_batch

# Seconds that a finished image waits for others. In a slow attack the next may be minutes away.
PATIENCE = 1.0


def search(attack: Attack, runner: Runner, rows: Rows, transfer: bool = False) -> Iterator[Found]:
    """Yields each chosen image once, as soon as its verdict is final."""
    passes, fault = torch.zeros_like(rows.label), torch.zeros_like(rows.label)
    # A transfer attack that returns its last point perturbs an image even if it is already wrong.
    skipped = ~rows.correct[rows.chosen] & (not (transfer and attack.returns_last))
    skipped |= attack.bound == 0
    if skipped.any():
        row = rows.chosen[skipped]
        bad_output = ~is_usable(rows.logits[row]) * BAD_OUTPUT
        yield Found(row, rows.clean[row], ~rows.correct[row], passes[row], passes[row], bad_output)

    left, stages = rows.chosen[~skipped], attack.stages(len(runner.classes))
    for number, stage in enumerate(stages, 1):
        survivors = [left[:0]]
        for found in _run(stage, runner, rows.only(left), transfer):
            passes[found.row] += found.passes
            fault[found.row] = torch.maximum(fault[found.row], found.fault)
            # One stage's fault taints a survivor, but not another stage's verified success.
            faults = torch.where(found.fooled & (found.fault == 0), 0, fault[found.row])
            final = found.fooled | (number == len(stages))
            survivors.append(found.row[~final])
            if final.any():
                yield replace(found, passes=passes[found.row], fault=faults)[final]
        left = torch.cat(survivors).sort().values


def _run(stage: Stage, runner: Runner, rows: Rows, transfer: bool) -> Iterator[Found]:
    if not len(rows.chosen):
        return
    if isinstance(stage, WholeBatch):
        for row in rows.chosen.split(runner.batch_size):
            yield run_whole_batch(stage, runner, rows.only(row), transfer)
    elif is_reduced(stage, runner):
        faulty = []
        for found in _scheduled(stage, runner, rows, True, transfer):
            faulty.append(found.row[found.fault > 0])
            yield found[found.fault == 0]
        # An overflow may be the precision's fault, so those images start over in fp32.
        again = replace(rows, chosen=torch.cat(faulty), gradient=None)
        yield from _scheduled(stage, runner, again, False, transfer)
    else:
        yield from _scheduled(stage, runner, rows, False, transfer)


def is_reduced(attack: Attack, runner: Runner) -> bool:
    """A smallest perturbation lies on the boundary, where fp32 would decide every step."""
    is_exact = attack.finds_smallest or isinstance(attack, WholeBatch)
    return not is_exact and runner.reduces(attack.uses_gradient)


def _scheduled(
    stage: Stepper, runner: Runner, rows: Rows, reduced: bool, transfer: bool
) -> Iterator[Found]:
    # In whole batches, because whoever reads a result makes a GPU's host wait.
    stream = Scheduler(stage, runner, reduced, transfer).run(rows)
    return regrouped(stream, runner.batch_size, PATIENCE)
