"""Carry a run out, and leave a truthful report however it ends."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from robustvit.data.checking import identities
from robustvit.engine.export import Export
from robustvit.engine.run import Run
from robustvit.engine.suite import CLEAN
from robustvit.errors import RobustvitError, some_of
from robustvit.evaluation.record import identity
from robustvit.files import digest, write_text
from robustvit.progress import progress_bar
from robustvit.report.formats import write_reports
from robustvit.results.folder import turn
from robustvit.results.manifest import ROLES, Manifest, read_manifest, write_manifest
from robustvit.results.reuse import UNREADABLE_LIST, carry_over
from robustvit.results.summary import Summary

log = logging.getLogger(__name__)


def prepare_export(export: Export, run: Run, manifest: Manifest, dry_run: bool) -> None:
    size, identities = 0, {}
    stored = manifest if dry_run else read_manifest(run.ledger.folder)
    for name, task in run.saved_sets.items():
        geometry = task.targets[0].model.preprocessing.geometry
        size += int(run.unsaved[name].sum()) * geometry.values
        cells = [cell.id for cell in task.job.cells]
        source = task.source.model
        parts = [identity(manifest, [source.name], cells), geometry]
        if not task.source.profile.is_stock or any(stored["cells"][c]["behaviour"] for c in cells):
            # Weights and settings do not pin a user's own code down.
            parts.append((stored["surrogates"] | stored["targets"])[source.name]["behaviour"])
            parts += [stored["cells"][cell]["behaviour"] for cell in cells]
        identities[name] = digest(*parts)
    megabytes = f"{max(size / 1e6, 0.1):,.1f} MB"
    log.info("Saving PNG images in %s: up to about %s, one folder a cell.", export.root, megabytes)
    if dry_run:
        return
    export.root.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(export.root).free:
        raise RobustvitError(f"{export.root} lacks room for {megabytes}; use --only or --limit")
    with turn(run.ledger.folder):
        export.claim(identities)


def take_over(folders: Sequence[Path], run: Run, manifest: Manifest) -> None:
    labels = {target.model.name: run.labels[target] for target in run.targets}
    for folder in folders:
        if count := carry_over(
            folder, run.ledger, manifest, identities(run.images), labels, run.mine
        ):
            log.info("Took %s outcomes from %s.", f"{count:,}", folder)


def _stop_for_unreadable(run: Run) -> NoReturn:
    folder, faults = run.ledger.folder, list(dict.fromkeys(map(str, run.unreadable)))
    write_text(folder / UNREADABLE_LIST, "".join(f"{fault}\n" for fault in faults))
    raise RobustvitError(
        f"{len(faults):,} images became unreadable during the run: {some_of(faults)}. All other "
        f"outcomes are in {folder}. Restore, mend or remove those files, and run the command again"
    )


def _with_findings(manifest: Manifest, run: Run) -> Manifest:
    manifest["notes"] = list(dict.fromkeys(manifest["notes"] + run.notes))
    for role in ROLES:
        for name in run.drifted & manifest[role].keys():
            manifest[role][name]["probe"]["drifted"] = True
    return manifest


def execute(run: Run, progress: bool) -> Summary:
    folder = run.ledger.folder

    def report() -> Summary:
        run.ledger.flush()
        with turn(folder):
            if run.notes or run.drifted:
                write_manifest(folder, _with_findings(read_manifest(folder), run))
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
    if run.cache_hits:
        log.info("%s crafted images came from the cache.", f"{run.cache_hits:,}")
    summary = report()
    if run.unreadable:
        _stop_for_unreadable(run)
    if summary.complete:
        (folder / UNREADABLE_LIST).unlink(missing_ok=True)
    has_all_labels = all(summary[target.model.name, CLEAN].complete for target in run.targets)
    for name, task in run.saved_sets.items():
        # Other ranks may still be at work, and the last one finishes the sets.
        if run.export and has_all_labels and not run.export.missing(name).any():
            labels = [summary.verdicts[t.model.name, CLEAN].label for t in task.targets]
            for target, top1 in run.export.finish(name, task.targets, labels).items():
                scored = (target, top1, run.export.folder(name))
                log.info("%s scores %.2f%% on %s.", *scored, extra={"from_any_rank": True})
    return summary
