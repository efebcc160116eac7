"""The few sentences that sum a run up."""

from collections import Counter

from robustvit.analysis.comparison import Comparison
from robustvit.analysis.conclusions import Conclusions
from robustvit.errors import some_of
from robustvit.runs.manifest import CLEAN
from robustvit.threats.budgets import distance_text


def verdict(conclusions: Conclusions) -> list[str]:
    return [
        *(_about(conclusions, target) for target in conclusions.targets),
        *_about_pairs(conclusions),
        _about_the_audit(conclusions),
    ]


def _about(conclusions: Conclusions, target: str) -> str:
    if not (clean := conclusions.summary[target, CLEAN]).complete:
        return f"{target} is not measured yet."
    text = f"{target} gets {clean.accuracy:.1f}% of {clean.n:,} clean images right"
    if not conclusions.summary.labelled:
        text = f"{target} keeps {clean.accuracy:.1f}% of its own {clean.n:,} clean predictions"
    attacked = [row for row in conclusions.accuracy_rows(target) if row.norm]
    if attacked:
        lowest = min(attacked, key=lambda row: (row.accuracy, row.eps is None, row.eps))
        text += f", and {lowest.accuracy:.1f}% at its lowest, in {lowest.cell}"
        if lowest.correct and (reach := conclusions.shortfall(target, lowest.cell)):
            text += f", whose steps reach only {reach}"
    medians = [
        f"{distance_text(row.median_distance, row.norm)} in {row.cell}"
        for row in conclusions.summary.rows
        if row.target == target
        and row.norm
        and row.median_distance
        and conclusions.summary.cells[row.cell]["figure"] == "distance"
    ]
    return f"{text}. Its median perturbation is {' and '.join(medians)}." if medians else f"{text}."


def _about_pairs(conclusions: Conclusions) -> list[str]:
    pairs: dict[tuple[str, str], list[Comparison]] = {}
    for row in conclusions.comparisons:
        pairs.setdefault((row.target, row.baseline), []).append(row)
    lines = []
    for (target, baseline), rows in pairs.items():
        where = {v: [row.cell for row in rows if row.verdict == v] for v in ("better", "worse")}
        clear = [f"{v} than {baseline} in {some_of(cells)}" for v, cells in where.items() if cells]
        counts = Counter(row.verdict for row in rows)
        unclear, doubted = counts["not distinguishable"], counts["unreliable"]
        size = (
            "with these seeds" if rows[0].over == "seeds" else f"at n = {conclusions.summary.n:,}"
        )
        if clear:
            lines.append(f"{target} is {', and '.join(clear)}.")
        if unclear:
            share = f"{unclear} of the {len(rows)} cells that they share"
            lines.append(f"{target} and {baseline} are not distinguishable {size} in {share}.")
        if doubted:
            lines.append(f"{doubted} of their cells have no verdict; comparisons.csv says why.")
    return lines


def _about_the_audit(conclusions: Conclusions) -> str:
    if conclusions.flags:
        flags = some_of(f"{check} for {target}" for target, check in conclusions.flags)
        return f"The audit flags {flags}."
    ran = sum(finding.status == "pass" for finding in conclusions.findings.values())
    text = f"The audit passed all that it could run: {ran} of {len(conclusions.findings)} checks"
    return (
        f"{text}; --suite audit runs the rest." if ran < len(conclusions.findings) else f"{text}."
    )
