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
from robustvit.errors import RobustvitError
from robustvit.evaluation.evaluate import Suites, estimate, evaluate
from robustvit.evaluation.plan.cells import read_suites
from robustvit.evaluation.plan.estimate import Estimate
from robustvit.experiments.series import classifier_planner, train_all, training_cost
from robustvit.models.specs import ModelSpec
from robustvit.reporting.results import Results
from robustvit.runs.manifest import MANIFEST_FILE, read_manifest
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
    allow_chance: bool = False,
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
        suite, limit, eps, only, surrogates, allow_chance: As for `evaluate`.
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
    if folder.is_file():
        raise RobustvitError(f"--out {folder} is a file, not a folder")
    if keywords.get("eta") == 0:
        raise RobustvitError("with --eta 0 the jigsaw model would be the plain one")
    arms, matched = _matched_arms(planner, match, folder)
    numbers = range(options.seed, options.seed + seeds)
    files = {(seed, arm): f"{arm}-seed{seed}.pt" for seed in numbers for arm in arms}
    runs = [planner.plan(folder / name, arms[arm], seed) for (seed, arm), name in files.items()]
    attacks: dict[str, Any] = {"suite": suite, "limit": limit, "eps": eps, "only": only}
    attacks |= {"surrogates": surrogates, "seed": options.seed, "device": options.device}
    attacks["skip_unreadable"] = keywords.get("skip_unreadable", False)
    if planner.source.record() is None:  # no checkpoint can say where images in memory are
        attacks["data"] = planner.data.test

    training, rehearsal = training_cost(runs), _rehearsed(runs[0], attacks)
    report = _run_folder(folder, set(files.values()), rehearsal.images, options.seed)
    for sentence in (matched, training, _attack_cost(rehearsal, len(runs), report)):
        print(sentence) if dry_run else log.info("%s", sentence)
    if dry_run:
        return None
    train_all(runs)
    if seeds > 1:
        attacks["groups"] = [f"{arm}={','.join(files[s, arm] for s in numbers)}" for arm in arms]
    attacks |= {"allow_chance": allow_chance, "progress": options.progress}
    return evaluate([run.out for run in runs], out=report, **attacks)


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


def _rehearsed(run: TrainingRun, attacks: dict[str, Any]) -> Estimate:
    """On an untrained model, which also shows now whether the attacks' settings can work."""
    with quietly(), TemporaryDirectory() as scratch:
        path = Path(scratch, run.out.name)
        with set_up(run, torch.device("cpu")) as setup:
            weights = setup.initial.model.network.state_dict()
            replace(first_checkpoint(run, setup), model=weights).save(path)
        return estimate(path, allow_chance=True, out=Path(scratch, "run"), **attacks)


def _run_folder(out: Path, targets: set[str], images: int, seed: int) -> Path:
    """`out`, unless it reports on another sample or on further seeds. The checkpoints serve all."""
    sample = f"n{images}-seed{seed}"
    for folder in (out, out / sample):
        if not (folder / MANIFEST_FILE).is_file():
            return folder
        old = read_manifest(folder)
        if (old["data"]["n"], old["seed"]) == (images, seed) and old["asked"].keys() <= targets:
            return folder
    return out / f"{sample}-of{len(targets)}"


def _attack_cost(rehearsal: Estimate, models: int, report: Path) -> str:
    typical, longest = map(duration, rehearsal.seconds(models))
    text = f"Attacks on n = {rehearsal.images:,} images will take about {typical}"
    text += f", and up to {longest} if the models are robust."
    if (report / MANIFEST_FILE).is_file():
        text += f" That includes what {report} already has."
    return text + (" Fitting surrogates, once, comes on top." if rehearsal.lacks_surrogates else "")
