"""Run an attack's stages over the images that are left, and verify what they find."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from robustvit.attacks.base import Attack, InRounds, Route, Stage, Stepper, WholeBatch
from robustvit.attacks.fast import Fast
from robustvit.attacks.losses import margin
from robustvit.engine.expectation import handicap, handicapped
from robustvit.engine.outputs import is_usable
from robustvit.engine.rounds import Nearest, run_rounds
from robustvit.engine.rows import BAD_OUTPUT, Found, Rows, is_blind, regrouped
from robustvit.engine.runner import Runner
from robustvit.engine.scheduler import Scheduler
from robustvit.engine.whole_batch import run_whole_batch

# Seconds that a finished image waits for others. In a slow attack the next may be minutes away.
PATIENCE = 1.0


def search(attack: Attack, runner: Runner, rows: Rows, transfer: bool = False) -> Iterator[Found]:
    """Yields each chosen image once, as soon as its verdict is final."""
    if rows.draws is not None and not (transfer or attack.finds_smallest):
        amount = handicap(rows.draws, rows.label)
        logits = handicapped(rows.logits, rows.label, amount)
        rows = replace(rows, logits=logits, inputs={"handicap": amount})
    # A transfer attack that returns its last point perturbs an image even if it is already wrong.
    skipped = ~rows.correct[rows.chosen] & (not (transfer and attack.returns_last))
    skipped |= attack.bound == 0
    if skipped.any():
        row = rows.chosen[skipped]
        bad_output = ~is_usable(rows.logits[row]) * BAD_OUTPUT
        yield Found.of(row, rows.clean[row], fooled=~rows.correct[row], fault=bad_output)

    # On a model that is known to mislead, the run has an adaptive cell of its own.
    can_go_on = attack.bound and not (transfer or runner.diagnosis.fault)
    blind, spent = [rows.chosen[:0]], torch.zeros_like(rows.label)
    for found in _in_stages(attack, runner, rows.only(rows.chosen[~skipped]), transfer):
        goes_on = is_blind(found.fault) & bool(can_go_on)
        blind.append(found.row[goes_on])
        spent[found.row] = found.passes
        if not goes_on.all():
            yield found[~goes_on]
    if len(row := torch.cat(blind)):  # `fast` does not need their own gradient
        fast = Fast(eps=attack.bound, norm=attack.norm)  # type: ignore[arg-type]
        for found in _run(fast, runner, rows.only(row.sort().values), False):
            # At age 0 it counts for every cell that this run serves.
            yield replace(found, age=0 * found.age, passes=found.passes + spent[found.row])


def _in_stages(attack: Attack, runner: Runner, rows: Rows, transfer: bool) -> Iterator[Found]:
    passes, fault = torch.zeros_like(rows.label), torch.zeros_like(rows.label)
    left, stages = rows.chosen, attack.stages(len(runner.classes))
    nearest = Nearest(rows.clean) if "handicap" in rows.inputs and len(stages) > 1 else None
    for number, stage in enumerate(stages, 1):
        survivors = [left[:0]]
        for found in _run(stage, runner, rows.only(left), transfer):
            passes[found.row] += found.passes
            fault[found.row] = torch.maximum(fault[found.row], found.fault)
            # One stage's fault taints a survivor, but not another stage's verified success.
            faults = torch.where(found.fooled & (found.fault == 0), 0, fault[found.row])
            final = found.fooled | (number == len(stages))
            survivors.append(found.row[~final])
            if nearest and len(found):
                logits = runner.mean_verdicts(found.image)
                nearest.offer(found.row, found.image, margin(logits, rows.label[found.row]))
                found = replace(found, image=nearest.points[found.row])
            if final.any():
                yield replace(found, passes=passes[found.row], fault=faults)[final]
        left = torch.cat(survivors).sort().values


def _run(
    stage: Stage, runner: Runner, rows: Rows, transfer: bool, route: Route | None = None
) -> Iterator[Found]:
    if not len(rows.chosen):
        return
    if isinstance(stage, WholeBatch):
        for row in rows.chosen.split(runner.batch_size):
            yield run_whole_batch(stage, runner, rows.only(row), transfer)
        return
    if isinstance(stage, InRounds):

        def run(stepper: Stepper, trials: Rows, route: Route) -> Iterator[Found]:
            return _run(stepper, runner, trials, transfer, route)

        yield from run_rounds(stage, runner, rows, run)
        return
    if runner.diagnosis.gives_labels_only and route is None:
        stage = stage.without_scores()
    if is_reduced(stage, runner):
        faulty = []
        for found in _scheduled(stage, runner, rows, True, transfer, route):
            faulty.append(found.row[found.fault > 0])
            yield found[found.fault == 0]
        # An overflow may be the precision's fault, so those images start over in fp32.
        rows = replace(rows, chosen=torch.cat(faulty), gradient=None)
    yield from _scheduled(stage, runner, rows, False, transfer, route)


def is_reduced(attack: Attack, runner: Runner) -> bool:
    is_exact = attack.needs_fp32 or isinstance(attack, WholeBatch)
    return not is_exact and runner.reduces(attack.uses_gradient)


def _scheduled(
    stage: Stepper, runner: Runner, rows: Rows, reduced: bool, transfer: bool, route: Route | None
) -> Iterator[Found]:
    # In whole batches, because whoever reads a result makes a GPU's host wait.
    stream = Scheduler(stage, runner, reduced, transfer, route).run(rows)
    return regrouped(stream, runner.batch_size, PATIENCE)
