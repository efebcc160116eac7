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


def search(
    attack: Attack, runner: Runner, rows: Rows, precision: str = "fp32", transfer: bool = False
) -> Iterator[Found]:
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
        for found in _run(stage, runner, rows.only(left), precision, transfer):
            passes[found.row] += found.passes
            fault[found.row] = torch.maximum(fault[found.row], found.fault)
            # One stage's fault taints a survivor, but not another stage's verified success.
            faults = torch.where(found.fooled & (found.fault == 0), 0, fault[found.row])
            final = found.fooled | (number == len(stages))
            survivors.append(found.row[~final])
            if final.any():
                yield replace(found, passes=passes[found.row], fault=faults)[final]
        left = torch.cat(survivors).sort().values


def _run(
    stage: Stage, runner: Runner, rows: Rows, precision: str, transfer: bool
) -> Iterator[Found]:
    if not len(rows.chosen):
        return
    if isinstance(stage, WholeBatch):
        for row in rows.chosen.split(runner.batch_size):
            yield run_whole_batch(stage, runner, rows.only(row), transfer)
    elif precision == "fp32":  # the pass that finds a success is then its verification
        yield from Scheduler(stage, runner, precision, transfer).run(rows)
    else:
        yield from _verified(stage, runner, rows, precision, transfer)


def _verified(
    stage: Stepper, runner: Runner, rows: Rows, precision: str, transfer: bool
) -> Iterator[Found]:
    """Search in reduced precision. Whatever fp32 disputes, or faults, starts over in fp32."""
    scheduler, doubtful = Scheduler(stage, runner, precision, transfer), []
    for found in regrouped(scheduler.run(rows), runner.batch_size):
        doubt = found.fault > 0
        worth_checking = found.fooled | stage.returns_last
        if not scheduler.skips_last_point and worth_checking.any():
            checked = found[worth_checking]
            logits = runner.verdicts(checked.image)
            wrong = logits.argmax(1) != rows.label[checked.row]
            doubt[worth_checking] |= (wrong != checked.fooled) | ~is_usable(logits)
        doubtful.append(found.row[doubt])
        yield found[~doubt]
    yield from Scheduler(stage, runner, "fp32", transfer).run(rows.only(torch.cat(doubtful)))
