"""Run a multi-round attack. Its trials share batches, and an image leaves at its first success."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from robustvit.attacks.multi_round import MultiRound, Round, RoundContext, Route
from robustvit.attacks.randomness import key_of
from robustvit.evaluation.probe.gradient_check import GradientCheck
from robustvit.evaluation.schedule.attack_result import AttackResult, concatenated
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.evaluation.verify.faults import can_be_robust
from robustvit.evaluation.verify.random_models import with_offset
from robustvit.runs.outcomes import MEANS


def run_rounds(
    attack: MultiRound, batch: CleanBatch, run: Callable[..., Iterator[AttackResult]]
) -> Iterator[AttackResult]:
    """Yields each chosen image once. `run(stepper, trials, route=...)` carries out a round."""
    model, context = batch.model, _context(batch)
    passes, fault = torch.zeros_like(batch.label), torch.zeros_like(batch.label)
    # On a random model, even a point that falls short costs accuracy.
    best = BestPoints(batch.clean) if model.is_random else None
    rounds, answer = attack.rounds(context), None
    while context.remaining.any():
        try:
            turn = rounds.send(answer)  # type: ignore[arg-type]
        except StopIteration:
            break
        live = context.remaining[turn.image].nonzero()[:, 0]
        loss = batch.clean.new_full(turn.image.shape, -torch.inf)
        answer = loss, batch.clean.new_empty(len(loss), *batch.clean.shape[1:])
        if not len(live):
            continue
        result = concatenated(list(run(turn.stepper, _trials(batch, turn, live), route=turn.route)))
        image = turn.image[result.row]
        loss[result.row], answer[1][result.row] = result.peak, result.image
        passes.index_add_(0, image, result.passes)
        fault.scatter_reduce_(0, image, result.fault * ~can_be_robust(result.fault), "amax")
        if best and turn.stepper.uses_gradient:
            best.offer(image, result.image, result.peak)
        if result.fooled.any():
            won = result[result.fooled]
            won = won[_first_of_each(turn.image, won.row)]
            row, means = turn.image[won.row], list(MEANS).index(_means(turn, model.gradients.check))
            context.remaining[row] = False
            yield replace(won, row=row, passes=passes[row], means=torch.full_like(row, means))
    for row in context.remaining.nonzero()[:, 0].split(model.batch_size.images):
        points = (best.points if best else batch.clean)[row]
        yield AttackResult.of(row, points, passes=passes[row], fault=fault[row])


class BestPoints:
    """For each image, the point with the highest margin so far."""

    def __init__(self, clean: Tensor) -> None:
        self.points, self.margin = clean.clone(), clean.new_full((len(clean),), -torch.inf)

    def offer(self, row: Tensor, points: Tensor, margin: Tensor) -> None:
        self.margin.scatter_reduce_(0, row, margin.nan_to_num(-torch.inf), "amax")
        best = (margin == self.margin[row]).nonzero()[:, 0]
        best = best[_first_of_each(row, best)]
        self.points[row[best]] = points[best]


def _first_of_each(image: Tensor, trial: Tensor) -> Tensor:
    """The indices in `trial` of the lowest trial of each image."""
    first = torch.full((int(image.max()) + 1,), len(image), device=image.device)
    first.scatter_reduce_(0, image[trial], trial, "amin")
    return (first[image[trial]] == trial).nonzero()[:, 0]


def _context(batch: CleanBatch) -> RoundContext:
    remaining = torch.zeros_like(batch.label, dtype=torch.bool)
    remaining[batch.chosen] = True
    check = batch.model.gradients.check

    @cache
    def clean_scores(route: Route) -> Tensor:
        if not check.fault:
            return batch.logits
        scores, row = batch.logits.clone(), remaining.nonzero()[:, 0]
        scores[row] = batch.model.mean_logits(batch.clean[row], route)
        return with_offset(scores, batch.label, batch.inputs.get("offset"))

    return RoundContext(
        batch.label,
        batch.clean.shape[1:].numel(),
        remaining,
        check.sources,
        clean_scores,
        check.has_scores,
        masks_gradient=bool(check.fault),
        is_random=batch.model.is_random,
    )


def _trials(batch: CleanBatch, turn: Round, live: Tensor) -> CleanBatch:
    """A row for each of the round's trials. The rows share the clean images."""
    image = turn.image
    salt = key_of(turn.stepper, turn.route) ^ turn.inputs.get("salt", 0)
    inputs = {name: values[image] for name, values in batch.inputs.items()} | turn.inputs
    rows = (batch.label[image], batch.key[image] ^ salt, batch.logits[image], batch.band[image])
    return CleanBatch(batch.model, batch.clean, *rows, live, image_index=image, inputs=inputs)


def _means(turn: Round, check: GradientCheck) -> str:
    """A key of `MEANS`."""
    if not turn.stepper.uses_gradient:
        return "decisions" if turn.stepper.queries_outside_budget else "queries"
    if turn.route.source != "own":
        return turn.route.source
    if check.hides_scores and check.uses_inner_scores:
        return "inner scores"
    return "smoothed gradient" if turn.route.smoothing else "gradient"
