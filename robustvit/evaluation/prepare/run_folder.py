"""Choose a run's folder and its precision. A run that has begun keeps both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robustvit.backends.base import DTYPES
from robustvit.config.options import EvaluationOptions
from robustvit.errors import RobustvitError
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.cells import Cell
from robustvit.runs.manifest import MANIFEST_FILE, Manifest, read_manifest
from robustvit.runs.naming import default_folder
from robustvit.runs.reuse import why_not_reusable

log = logging.getLogger(__name__)


def beside_older_versions(cells: list[Cell], out: Path | None) -> list[Cell]:
    """Where `out` has an older version of one of our attacks, today's gets a cell of its own."""
    old = read_manifest(out)["cells"] if out and (out / MANIFEST_FILE).is_file() else {}

    def named(cell: Cell) -> Cell:
        version = cell.attack.version
        if not (cell.attack.is_builtin and cell.id in old and old[cell.id]["version"] < version):
            return cell
        log.info("%s in %s is from an older attack. It stays, beside a new cell.", cell.id, out)
        return replace(cell, id=f"{cell.id}-v{version}")

    return list(map(named, cells))


def choose_folder(
    manifest: Manifest,
    suite_name: str,
    models: Sequence[PreparedModel],
    options: EvaluationOptions,
    reusable: bool,
) -> Path:
    """Also sets the precision of the `manifest` and of the `models`.

    Unless the run is `reusable`, no later command could find its folder, so it gets a new one.
    """
    asked, reuse = options.compute.precision, options.output.reuse

    def folder_for(precision: str) -> Path:
        described: Manifest = {**manifest, "precision": precision}
        return options.output.out or default_folder(suite_name, described, reusable)

    gains = any(model.passes.gains_from_reducing for model in models)
    precision: str = asked
    if asked == "auto":
        fastest = models[0].passes.kind.fast_precision(models[0].device) if gains else "fp32"
        folders = [*map(folder_for, (fastest, *DTYPES)), reuse]
        begun = next((f for f in folders if f and (f / MANIFEST_FILE).is_file()), None)
        precision = read_manifest(begun)["precision"] if begun else fastest
    for model in models:
        stays_exact = asked == "auto" and gains and not model.passes.gains_from_reducing
        model.passes.precision = "fp32" if stays_exact else precision
    manifest["precision"] = precision
    if reuse and (reason := why_not_reusable(reuse, manifest)):
        raise RobustvitError(f"--reuse {reuse} holds a run with {reason}")
    return folder_for(precision)
