"""One evaluation, from what the user named to a finished run folder."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustvit.data.label_spaces import model_labels
from robustvit.data.sources import Source
from robustvit.devices import choose_device, private_randomness, rank_and_world, true_fp32
from robustvit.engine.chance import refuse_chance_accuracy
from robustvit.engine.estimate import LEAST_WORK_FOR_COMPILING, describe_plan
from robustvit.engine.export import Export
from robustvit.engine.plan import plan
from robustvit.engine.precision import choose_precision
from robustvit.engine.run import Run
from robustvit.engine.runner import Runner, borrowed, compiling
from robustvit.engine.suite import read_suites
from robustvit.errors import RobustvitError
from robustvit.evaluation.record import default_folder, describe_run, identity
from robustvit.evaluation.subject import choose_images, shape_of_tensors
from robustvit.evaluation.surrogates import choose_surrogates
from robustvit.models.classifier import Classifier
from robustvit.models.loading import Model, load_all
from robustvit.progress import progress_bar
from robustvit.report.formats import write_reports
from robustvit.results.folder import checked_against, turn, writing_to
from robustvit.results.manifest import Manifest
from robustvit.results.outcomes import Ledger
from robustvit.results.summary import Summary

log = logging.getLogger(__name__)


def evaluate(
    model: Model | Sequence[Model],
    data: Any = None,
    suite: str | Path | Sequence[str | Path] = "whitebox",
    *,
    surrogates: Model | Sequence[Model] = (),
    labels: str | Path | None = None,
    label_column: str | None = None,
    label_base: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    only: str | Sequence[str] = (),
    eps: str | float | Sequence[str | float] = (),
    crop_pct: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool | None = None,
    out: str | Path | None = None,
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
        if value is not None and value < 1:
            raise RobustvitError(f"--{name} must be 1 or more")
    chosen_suite = read_suites(_several(suite), _several(eps))
    patterns = [part.strip() for text in _several(only) for part in text.split(",") if part.strip()]
    where = choose_device(device)
    models, named_surrogates = _several(model), _several(surrogates)
    crop = chosen_suite.settings.preprocessing | (
        {} if crop_pct is None else {"crop_pct": crop_pct}
    )
    targets = [target.variant(crop) for target in load_all(models, **description)]
    source = Source(data, labels, label_column, label_base)
    available = choose_images(source, split, targets)
    images = available.sample(limit, seed)
    shape = {k: v for k, v in shape_of_tensors(images).items() if description.get(k) is None}
    targets = [
        target.variant(shape) if _is_plain_module(given) else target
        for target, given in zip(targets, models, strict=True)
    ]

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(private_randomness(seed, where))

        def runner_for(classifier: Classifier) -> Runner:
            stack.enter_context(borrowed(classifier, where))
            with true_fp32(where):
                runner = Runner(classifier, where, batch_size)
            log.info(
                "%s: %s; %s.", classifier.name, classifier.description, classifier.preprocessing
            )
            return runner

        runners = [runner_for(target) for target in targets]
        for runner in runners:
            wanted = model_labels(images, runner.classes, runner.model.name)
            if not allow_chance:
                refuse_chance_accuracy(runner, images, wanted)
        cells, crafters = choose_surrogates(
            chosen_suite,
            patterns,
            named_surrogates,
            runners,
            source,
            description,
            progress,
            dry_run,
        )
        by_name = {crafter.name: runner_for(crafter) for crafter in crafters}
        stack.enter_context(true_fp32(where))
        precision = choose_precision(precision, where, len(images))
        manifest = describe_run(
            images,
            len(available),
            runners,
            list(by_name.values()),
            chosen_suite,
            cells,
            seed,
            precision,
        )
        # No hash can see every change to a module in memory, so it resumes only when asked to.
        reusable = not any(isinstance(m, nn.Module) for m in models + named_surrogates)
        folder = Path(out or default_folder(chosen_suite, manifest, reusable))
        if dry_run:
            checked_against(folder, manifest)
        else:
            stack.enter_context(writing_to(folder, manifest, rank_and_world()[0]))
        export = Export(Path(save_adversarial), images) if save_adversarial else None
        jobs = plan(cells, nest=export is None)
        run = Run(
            images, runners, by_name, jobs, Ledger(folder, images.names), seed, precision, export
        )
        resumed = f", which already has {run.ledger.found:,} outcomes" if run.ledger.found else ""
        log.info(
            "%s images on %s in %s. Run folder: %s%s.",
            f"{len(images):,}",
            where,
            precision,
            folder,
            resumed,
        )
        if export:
            _prepare_export(export, run, manifest, dry_run)
        if dry_run:
            print("\n".join(describe_plan(run)))
            return None
        if compile or (
            compile is None and where.type == "cuda" and run.work_left() >= LEAST_WORK_FOR_COMPILING
        ):
            stack.enter_context(compiling(run.runners))
        return _execute(run, folder, progress)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_plain_module(model: Model) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, Classifier)


def _prepare_export(export: Export, run: Run, manifest: Manifest, dry_run: bool) -> None:
    size = 0
    identities = {}
    for name, task in run.saved_sets.items():
        geometry = task.targets[0].model.preprocessing
        size += (
            int(run.unsaved[name].sum()) * geometry.channels * geometry.size[0] * geometry.size[1]
        )
        cells = [cell.id for cell in task.job.cells]
        identities[name] = identity(manifest, [task.source.model.name], cells) + str(
            geometry.geometry
        )
    log.info(
        "Saving %d sets of PNG images in %s: up to about %.1f MB.",
        len(identities),
        export.root,
        size / 1e6,
    )
    if not dry_run:
        export.root.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(export.root).free:
            raise RobustvitError(
                f"{export.root} lacks room for {size / 1e6:,.0f} MB; use --only or --limit"
            )
        with turn(run.ledger.folder):
            export.claim(identities)


def _execute(run: Run, folder: Path, progress: bool) -> Summary:
    def report() -> Summary:
        run.ledger.flush()
        with turn(folder):
            summary = Summary([folder])
            write_reports(summary)
        return summary

    if run.ledger.found and rank_and_world()[0] == 0:
        report()  # after a kill, the old report must not pass for this run's
    try:
        with progress_bar(run.work_left(), progress and rank_and_world()[0] == 0) as advance:
            run.execute(advance)
    except BaseException:
        with suppress(RobustvitError):  # a full disk must not hide what went wrong first
            report()
        raise
    summary = report()
    if run.export:
        for name, task in run.saved_sets.items():
            if not run.export.missing(name).any():  # other ranks may still be saving
                for target, top1 in run.export.finish(name, task.targets).items():
                    log.info("%s scores %.2f%% on %s.", target, top1, run.export.folder(name))
    return summary
