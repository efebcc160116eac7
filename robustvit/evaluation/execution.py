"""Carry a run out, and leave a truthful report however it ends."""

import logging
import shutil
from contextlib import suppress

from robustvit.engine.export import Export
from robustvit.engine.run import Run
from robustvit.errors import RobustvitError
from robustvit.evaluation.record import identity
from robustvit.files import digest
from robustvit.progress import progress_bar
from robustvit.report.formats import write_reports
from robustvit.results.folder import turn
from robustvit.results.manifest import Manifest
from robustvit.results.summary import Summary

log = logging.getLogger(__name__)


def prepare_export(export: Export, run: Run, manifest: Manifest, dry_run: bool) -> None:
    size, identities = 0, {}
    for name, task in run.saved_sets.items():
        geometry = task.targets[0].model.preprocessing.geometry
        size += int(run.unsaved[name].sum()) * geometry.values
        cells = [cell.id for cell in task.job.cells]
        identities[name] = digest(identity(manifest, [task.source.model.name], cells), geometry)
    megabytes = f"{max(size / 1e6, 0.1):,.1f} MB"
    log.info("Saving PNG images in %s: up to about %s, one folder a cell.", export.root, megabytes)
    if dry_run:
        return
    export.root.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(export.root).free:
        raise RobustvitError(f"{export.root} lacks room for {megabytes}; use --only or --limit")
    with turn(run.ledger.folder):
        export.claim(identities)


def execute(run: Run, progress: bool) -> Summary:
    folder = run.ledger.folder

    def report() -> Summary:
        run.ledger.flush()
        with turn(folder):
            summary = Summary([folder])
            write_reports(summary)
        return summary

    work = run.work_left()
    if run.leads and work:
        report()  # after a kill, an older report must not pass for this run's
    try:
        with progress_bar(work, progress and run.leads) as advance:
            run.execute(advance)
    except BaseException:
        with suppress(RobustvitError):  # a full disk must not hide what went wrong first
            report()
        raise
    summary = report()
    for name, task in run.saved_sets.items():
        if run.export and not run.export.missing(name).any():  # other ranks may still be saving
            for target, top1 in run.export.finish(name, task.targets).items():
                scored = (target, top1, run.export.folder(name))
                log.info("%s scores %.2f%% on %s.", *scored, extra={"from_any_rank": True})
    return summary
