"""The tables behind the accuracies: comparisons, curves, success rates, classes and the audit."""

import numpy as np

from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.statistics import accuracy_text
from robustvit.analysis.summary import Summary
from robustvit.reporting.tables import Table, comparison_text
from robustvit.threats.base import THREATS
from robustvit.threats.budgets import distance_text

WEAKEST_CLASSES, MIN_IMAGES_A_CLASS = 5, 5


def detail_tables(conclusions: Conclusions) -> list[Table]:
    summary = conclusions.summary
    curves = [name for name, cell in summary.cells.items() if cell["figure"] == "distance"]
    tables = [_curve(summary, name) for name in curves]
    tables += [_comparisons(conclusions), _success(summary)]
    tables += [_weakest_classes(conclusions), _audit(conclusions)]
    return [table for table in tables if table.rows]


def _comparisons(conclusions: Conclusions) -> Table:
    rows = [
        [f"{c.target} − {c.baseline}", c.cell, comparison_text(c), f"{c.p_holm:.2g}", c.verdict]
        for c in conclusions.comparisons
    ]
    return Table("Comparisons", ["Pair", "Cell", "Difference", "Corrected p", "Verdict"], rows, 2)


def finished(summary: Summary, cell: str) -> list[str]:
    return [row.target for row in summary.rows if row.cell == cell and row.complete]


def _curve(summary: Summary, cell: str) -> Table:
    """Budgets that double, from where hardly any image is fooled to where most are."""
    norm, targets = str(summary.cells[cell]["norm"]), finished(summary, cell)
    distances = [summary.shown(target, cell) for target in targets]
    found = np.concatenate([d[(d > 0) & np.isfinite(d)] for d in distances] or [[]])
    rows, unit = [], 1 / THREATS[norm].scale
    if len(found):
        low, high = np.log2(np.quantile(found, [0.05, 0.95]) / unit)
        for eps in unit * 2.0 ** np.arange(np.floor(low), np.ceil(high) + 1)[-8:]:
            figures = (accuracy_text(100 * (d > eps).mean(), summary.n) for d in distances)
            rows.append([distance_text(eps, norm), *figures])
    return Table(f"Accuracy against the budget, from {cell}", ["ε", *targets], rows)


def _success(summary: Summary) -> Table:
    def text(value: float | None) -> str:
        return "–" if value is None else f"{value:.1f}"

    columns = {
        "Success, %": "success_rate",
        "Reached its target class, %": "target_success",
        "Median queries to a success": "median_queries",
        "Mean passes": "mean_passes",
    }
    results = [row for row in summary.rows if row.success_rate is not None]
    keys = {t: key for t, key in columns.items() if any(vars(r)[key] is not None for r in results)}
    rows = [[r.target, r.cell, *(text(vars(r)[key]) for key in keys.values())] for r in results]
    title = "Success among the images that are right when clean"
    return Table(title, ["Target", "Cell", *keys], rows, 2)


def _weakest_classes(conclusions: Conclusions) -> Table:
    """In each target's hardest cell that leaves something to tell its classes apart."""
    summary, rows = conclusions.summary, []
    for target in conclusions.targets:
        telling = [row for row in conclusions.accuracy_rows(target) if (row.accuracy or 0) >= 10]
        if not telling:
            continue
        cell = min(telling, key=lambda row: row.correct or 0).cell
        verdicts = summary.verdicts[target, cell]
        names = summary.manifest["targets"][target]["class_names"]
        counts, right = np.bincount(verdicts.label), verdicts.expected(verdicts.robust)
        shares = 100 * np.bincount(verdicts.label, right) / counts.clip(min=1)
        enough = np.flatnonzero(counts >= MIN_IMAGES_A_CLASS)
        for label in enough[np.argsort(shares[enough], kind="stable")][:WEAKEST_CLASSES]:
            figure = accuracy_text(shares[label], int(counts[label]))
            rows.append([target, cell, names[str(label)], str(counts[label]), figure])
    return Table("Weakest classes", ["Target", "Cell", "Class", "n", "Accuracy"], rows, 3)


def _audit(conclusions: Conclusions) -> Table:
    rows = [[*key, finding.status, finding.detail] for key, finding in conclusions.findings.items()]
    return Table("Audit", ["Target", "Check", "Status", "Detail"], rows, 4)
