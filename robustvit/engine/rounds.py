"""Run an attack in rounds: its trials share batches, and an image leaves at its first success."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from robustvit.attacks.base import InRounds, Round, Route, Scene, Stepper
from robustvit.attacks.randomness import key_of
from robustvit.engine.expectation import handicapped
from robustvit.engine.rows import MEANS, Found, Rows, is_valid, joined
from robustvit.engine.runner import Runner

RunStepper = Callable[[Stepper, Rows, Route], Iterator[Found]]


def run_rounds(attack: InRounds, runner: Runner, rows: Rows, run: RunStepper) -> Iterator[Found]:
    """Yields each chosen image once. Which trials it gets depends on no other image."""
    scene = _scene(runner, rows)
    passes, fault = torch.zeros_like(rows.label), torch.zeros_like(rows.label)
    # On a random model, even a point that falls short costs accuracy.
    nearest = Nearest(rows.clean) if runner.is_random else None
    rounds, answer = attack.rounds(scene), None
    while scene.standing.any():
        try:
            turn = rounds.send(answer)  # type: ignore[arg-type]
        except StopIteration:
            break
        live = scene.standing[turn.image].nonzero()[:, 0]
        loss = rows.clean.new_full(turn.image.shape, -torch.inf)
        answer = loss, rows.clean.new_empty(len(loss), *rows.clean.shape[1:])
        if not len(live):
            continue
        found = joined(list(run(turn.stepper, _trials(rows, turn, live), turn.route)))
        image = turn.image[found.row]
        loss[found.row], answer[1][found.row] = found.peak, found.image
        passes.index_add_(0, image, found.passes)
        fault.scatter_reduce_(0, image, found.fault * ~is_valid(found.fault), "amax")
        if nearest and turn.stepper.uses_gradient:
            nearest.offer(image, found.image, found.peak)
        if found.fooled.any():
            won = found[found.fooled]
            won = won[_first_of_each(turn.image, won.row)]
            row, means = turn.image[won.row], MEANS.index(_means(turn, runner))
            scene.standing[row] = False
            yield replace(won, row=row, passes=passes[row], means=torch.full_like(row, means))
    for row in scene.standing.nonzero()[:, 0].split(runner.batch_size):
        points = (nearest.points if nearest else rows.clean)[row]
        yield Found.of(row, points, passes=passes[row], fault=fault[row])


class Nearest:
    """For each image, the point with the highest margin so far."""

    def __init__(self, clean: Tensor) -> None:
        self.points, self.margin = clean.clone(), clean.new_full((len(clean),), -torch.inf)

    def offer(self, row: Tensor, points: Tensor, margin: Tensor) -> None:
        self.margin.scatter_reduce_(0, row, margin.nan_to_num(-torch.inf), "amax")
        best = (margin == self.margin[row]).nonzero()[:, 0]
        best = best[_first_of_each(row, best)]
        self.points[row[best]] = points[best]


def _first_of_each(image: Tensor, trial: Tensor) -> Tensor:
    """Places in `trial`: of those that belong to one image, the lowest."""
    first = torch.full((int(image.max()) + 1,), len(image), device=image.device)
    first.scatter_reduce_(0, image[trial], trial, "amin")
    return (first[image[trial]] == trial).nonzero()[:, 0]


def _scene(runner: Runner, rows: Rows) -> Scene:
    standing = torch.zeros_like(rows.label, dtype=torch.bool)
    standing[rows.chosen] = True
    diagnosis = runner.diagnosis

    @cache
    def clean_scores(route: Route) -> Tensor:
        if not diagnosis.fault:
            return rows.logits
        scores, row = rows.logits.clone(), standing.nonzero()[:, 0]
        scores[row] = runner.mean_verdicts(rows.clean[row], route)
        return handicapped(scores, rows.label, rows.inputs.get("handicap"))

    return Scene(
        rows.label,
        rows.clean.shape[1:].numel(),
        standing,
        diagnosis.sources,
        clean_scores,
        diagnosis.has_scores,
        bool(diagnosis.fault),
        runner.is_random,
    )


def _trials(rows: Rows, turn: Round, live: Tensor) -> Rows:
    image = turn.image
    salt = key_of(turn.stepper, turn.route) ^ turn.inputs.get("salt", 0)
    return Rows(
        rows.clean,
        rows.label[image],
        rows.key[image] ^ salt,
        rows.logits[image],
        rows.band[image],
        None,
        live,
        origin=image,
        inputs={name: values[image] for name, values in rows.inputs.items()} | turn.inputs,
    )


def _means(turn: Round, runner: Runner) -> str:
    if not turn.stepper.uses_gradient:
        return "decisions" if turn.stepper.leaves_ball else "queries"
    if turn.route.source != "own":
        return turn.route.source
    if runner.diagnosis.hides_scores and runner.diagnosis.uses_inner_scores:
        return "inner scores"
    return "smoothed gradient" if turn.route.smoothing else "gradient"
