"""`robustvit.compare`: the paper's experiment, on any data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from robustvit.config.fields import Count, as_list
from robustvit.config.parsing import convert
from robustvit.evaluation.evaluate import Suites, estimate, evaluate
from robustvit.evaluation.plan.cells import read_suites
from robustvit.experiments.series import classifier_planner, train_all, training_cost
from robustvit.models.specs import ModelSpec
from robustvit.reporting.results import Results
from robustvit.training.cost import steps_and_flops
from robustvit.training.fit import TrainingRun, first_checkpoint, set_up
from robustvit.training.planner import Planner
from robustvit.utils.progress import duration, quietly

log = logging.getLogger(__name__)
# The paper's three, and one that can tell models apart where those leave them all at 0%.
DEFAULT_SUITES = ("whitebox", "blackbox-query", "blackbox-transfer", "curve")
Match = Literal["steps", "compute"]


def compare(
    data: Any = None,
    *,
    seeds: int = 3,
    match: Match = "steps",
    suite: Suites = DEFAULT_SUITES,
    out: str | Path = "reports/compare",
    limit: int | None = None,
    eps: str | float | Sequence[str | float] = (),
    only: str | Sequence[str] = (),
    surrogates: ModelSpec | Sequence[ModelSpec] = (),
    dry_run: bool = False,
    **keywords: Any,
) -> Results | None:
    """Train a plain and a jigsaw model for each seed, attack them all, and compare the two groups.

    The same call continues a stopped experiment, and one with more seeds or suites extends it.

    Args:
        data: The images, as for `train`. The models are attacked on its test images.
        seeds: How many pairs to train. Their seeds count up from `seed`.
        match: Give both models the same "steps", or the plain one more, to the same "compute".
        out: The folder for the checkpoints and the report.
        suite, limit, eps, only, surrogates: As for `evaluate`.
        dry_run: Print the cost, and return None.
        keywords: Those of `train`, such as `eta` or `epochs`.

    Raises:
        RobustvitError: If the input is wrong, or `out` holds another experiment.
    """
    seeds, match = convert(seeds, Count, "--seeds"), convert(match, Match, "--match")
    suite = as_list(suite) or DEFAULT_SUITES
    read_suites(suite)  # a misspelt name must not wait for the data
    planner, folder = classifier_planner(data, **keywords), Path(out).expanduser()
    options = planner.options
    arms, matched = _matched_arms(planner, match, folder)
    runs = [
        planner.plan(folder / f"{name}-seed{seed}.pt", changes, seed)
        for seed in range(options.seed, options.seed + seeds)
        for name, changes in arms.items()
    ]
    attacks: dict[str, Any] = {"suite": suite, "limit": limit, "eps": eps, "only": only}
    attacks |= {"surrogates": surrogates, "seed": options.seed, "device": options.device}
    attacks["skip_unreadable"] = keywords.get("skip_unreadable", False)
    if planner.source.record() is None:  # no checkpoint can say where images in memory are
        attacks["data"] = planner.data.test

    for sentence in (matched, training_cost(runs), _attack_cost(runs, attacks)):
        print(sentence) if dry_run else log.info("%s", sentence)
    if dry_run:
        return None
    train_all(runs)
    members = {name: [r.out.name for r in runs if r.out.name.startswith(name)] for name in arms}
    groups = [f"{name}={','.join(files)}" for name, files in members.items() if seeds > 1]
    targets = [run.out for run in runs]
    return evaluate(targets, groups=groups, out=folder, progress=options.progress, **attacks)


def _matched_arms(
    planner: Planner, match: Match, folder: Path
) -> tuple[dict[str, dict[str, Any]], str]:
    """Each group's changes to the recipe, and a sentence on how they are matched."""
    arms: dict[str, dict[str, Any]] = {"plain": {"jigsaw": False}, "jigsaw": {"jigsaw": True}}
    (steps, plain), (_, jigsaw) = (
        steps_and_flops(planner.plan(folder / name, changes, seed=0))
        for name, changes in arms.items()
    )
    cost = f"A jigsaw step takes {jigsaw / plain:.2f} times the operations of a plain one."
    if match == "steps":
        return arms, f"{cost} Both models get {steps:,} steps."
    longer = arms["plain"]["steps"] = round(steps * jigsaw / plain)
    return arms, f"{cost} The jigsaw model gets {steps:,} steps, and the plain one {longer:,}."


def _attack_cost(runs: Sequence[TrainingRun], attacks: dict[str, Any]) -> str:
    """From an untrained model, which also shows now whether the attacks' settings can work."""
    with quietly(), TemporaryDirectory() as scratch:
        path = Path(scratch, runs[0].out.name)
        with set_up(runs[0], torch.device("cpu")) as setup:
            weights = setup.initial.model.network.state_dict()
            replace(first_checkpoint(runs[0], setup), model=weights).save(path)
        plan = estimate(path, allow_chance=True, out=Path(scratch, "run"), **attacks)
    typical, longest = map(duration, plan.seconds(len(runs)))
    fitting = " Fitting the surrogates, once, comes on top." if plan.lacks_surrogates else ""
    return (
        f"Attacking {plan.images:,} images on each will take about {typical}, and up to {longest} "
        f"if the models are robust.{fitting}"
    )
