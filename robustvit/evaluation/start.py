"""One evaluation, from what the user named to a finished run folder."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustvit.data.checking import identities
from robustvit.data.sources import Source
from robustvit.devices import (
    choose_device,
    measuring_on,
    private_generators,
    rank_and_world,
    spans_nodes,
)
from robustvit.engine.borrowing import borrowed
from robustvit.engine.crafted import CraftedCache
from robustvit.engine.estimate import describe_plan, repays_compiling
from robustvit.engine.export import Export
from robustvit.engine.plan import plan
from robustvit.engine.precision import check_precision
from robustvit.engine.run import Run
from robustvit.engine.runner import Runner
from robustvit.engine.suite import read_suites
from robustvit.errors import RobustvitError
from robustvit.evaluation.adaptive import with_adaptive_cells
from robustvit.evaluation.assumptions import check_assumptions
from robustvit.evaluation.execution import execute, prepare_export, take_over
from robustvit.evaluation.model_input import cropped, fitted_to_images
from robustvit.evaluation.precision import settle_precision
from robustvit.evaluation.record import account, default_folder, describe_run, stopped_siblings
from robustvit.evaluation.subject import checked_sample, choose_images
from robustvit.evaluation.surrogates import (
    SHARED_WITH_SURROGATES,
    check_surrogates,
    choose_surrogates,
    load_for_the_task,
)
from robustvit.image_cache import ImageCache
from robustvit.models.classifier import Classifier
from robustvit.models.description import describe
from robustvit.models.loading import Model, load_all
from robustvit.results.comparison import parse_groups
from robustvit.results.folder import checked_against, wait_for_ranks, writing_to
from robustvit.results.manifest import Manifest
from robustvit.results.outcomes import Ledger
from robustvit.results.reuse import obstacle, write_image_list
from robustvit.results.summary import Summary
from robustvit.settings import several

log = logging.getLogger(__name__)


def evaluate(
    model: Model | Sequence[Model],
    data: Any = None,
    suite: str | Path | Sequence[str | Path] = "fast",
    *,
    surrogates: Model | Sequence[Model] = (),
    stand_in: Model | None = None,
    labels: str | Path | None = None,
    label_column: str | None = None,
    label_base: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    restrict_classes: bool = False,
    only: str | Sequence[str] = (),
    eps: str | float | Sequence[str | float] = (),
    groups: str | Sequence[str] = (),
    crop_pct: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool | None = None,
    cache: bool = True,
    out: str | Path | None = None,
    reuse: str | Path | None = None,
    save_adversarial: str | Path | None = None,
    allow_chance: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    **description: Any,
) -> Summary | None:
    """Attack one or more models, write the run folder and return its summary.

    The keywords are the options of `robustvit attack`; `description` goes to `robustvit.load`.
    A dry run prints its plan and returns None.
    """
    for name, value in (("limit", limit), ("batch-size", batch_size)):
        if value is not None and not (isinstance(value, Integral) and value > 0):
            raise RobustvitError(f"--{name} must be a whole number, 1 or more")
    check_precision(precision)
    store = ImageCache() if cache else None
    suites = read_suites(several(suite), _split_at_commas(eps))
    where = choose_device(device)
    models, named_surrogates = several(model), several(surrogates)
    source, description = Source(data, labels, label_column, label_base), describe(description)
    check_surrogates(suites, named_surrogates)
    # A module in memory has no name by which to find its folder again.
    others = named_surrogates if stand_in is None else [*named_surrogates, stand_in]
    reusable = not any(isinstance(given, nn.Module) for given in models + others)
    if not (reusable or out) and rank_and_world()[1] > 1:
        raise RobustvitError("ranks that share a module in memory need one run folder; give out=")

    with ExitStack() as stack:
        stack.enter_context(private_generators(seed, where))
        stack.enter_context(measuring_on(where))

        def runner_for(found: Classifier) -> Runner:
            stack.enter_context(borrowed(found, where))
            runner = Runner(found, where, batch_size)
            if restrict_classes:
                runner.restrict_to(available)
            log.info("%s", account(runner, images))
            return runner

        loaded = load_all(models, description, SHARED_WITH_SURROGATES if others else ())
        available = choose_images(source, split, loaded, needs_labels=False)
        images = checked_sample(available, loaded, split, limit, seed, skip_unreadable)
        for note in (images.account, *images.notes):
            log.info("%s", note)
        if not images.labelled:
            log.info("The images have no labels; each model's clean predictions stand in for them.")
        crop = suites.settings.preprocessing | ({} if crop_pct is None else {"crop_pct": crop_pct})
        targets = [
            runner_for(cropped(fitted_to_images(found, images), given, crop))
            for found, given in zip(loaded, models, strict=True)
        ]
        check_assumptions(targets, images, available, allow_chance)
        cells, chosen = choose_surrogates(
            suites,
            _split_at_commas(only),
            named_surrogates,
            targets,
            source,
            images,
            description,
            progress,
            dry_run,
            skip_unreadable,
        )
        crafters = {found.name: runner_for(found) for found in chosen}
        # A surrogate that guesses would make every target look robust.
        check_assumptions(crafters.values(), images, available, allow_chance or dry_run)
        guide = None
        if stand_in is not None:
            (found,) = load_for_the_task([stand_in], description)
            guide = runner_for(fitted_to_images(found, images, targets[0].model.preprocessing))
            check_assumptions([guide], images, available, allow_chance)
        cells = with_adaptive_cells(cells, targets, images, guide)

        manifest = describe_run(
            images, len(available), targets, list(crafters.values()), suites, cells, seed
        )
        manifest["groups"] = parse_groups(several(groups), list(manifest["targets"]))

        def folder_for(described: Manifest) -> Path:
            return Path(out or default_folder(suites, described, reusable))

        runners = [*targets, *crafters.values()]
        precision = manifest["precision"] = settle_precision(
            precision, runners, manifest, folder_for, reuse
        )
        folder = folder_for(manifest)
        if reuse and (reason := obstacle(Path(reuse), manifest)):
            raise RobustvitError(f"--reuse {reuse} holds a run with {reason}")
        if dry_run:
            checked_against(folder, manifest)
        else:
            stack.enter_context(writing_to(folder, manifest, rank_and_world()[0]))
            write_image_list(folder, identities(images))
        ledger = Ledger(folder, images.names)
        resumed = f", which already has {ledger.found:,} outcomes" if ledger.found else ""
        log.info(
            "%d images on %s in %s. Run folder: %s%s.",
            len(images),
            where,
            precision,
            folder,
            resumed,
        )

        export = Export(Path(save_adversarial), images) if save_adversarial else None
        # A saved image belongs to one cell, so cells do not share a run then. Nor do they on a
        # random model, where each cell's own last point is scored.
        jobs = plan(cells, nest=not (export or any(target.is_random for target in targets)))
        # Nor can a hash vouch for a user's own code in memory, or for a random model.
        in_memory = any(isinstance(given, nn.Module) for given in named_surrogates)
        steady = [
            runner
            for runner in crafters.values()
            if not runner.is_random and (runner.profile.is_stock or not in_memory)
        ]
        crafted = CraftedCache(store, steady) if store and store.cap else None
        run = Run(images, targets, crafters, jobs, ledger, seed, export, crafted)
        if export:
            prepare_export(export, run, manifest, dry_run)
        if dry_run:
            print("\n".join(describe_plan(run)))
            return None
        siblings = stopped_siblings(folder, manifest) if reusable and not out else []
        take_over([Path(reuse)] if reuse else siblings, run, manifest)
        if repays_compiling(run) if compile is None else compile:
            # Every attack and model is one more version of the same few functions.
            limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}
            stack.enter_context(torch._dynamo.config.patch(limits))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "TensorFloat32")  # fp32 is exact on purpose
            for runner in runners:
                runner.start_compiling()
        summary = execute(run, progress)
    if spans_nodes():  # five minutes after its own ranks end, torchrun takes the other nodes down
        wait_for_ranks(folder, manifest, rank_and_world()[1])
    return summary


def _split_at_commas(value: Any) -> list[Any]:
    parts = (part.strip() for item in several(value) for part in str(item).split(","))
    return [part for part in parts if part]
