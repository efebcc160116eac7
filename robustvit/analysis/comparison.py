"""Test whether one model is more robust than another, image by image or over seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from robustvit.analysis import statistics
from robustvit.analysis.summary import Summary
from robustvit.errors import RobustvitError, some_of
from robustvit.runs.identity import is_same_network
from robustvit.runs.manifest import CLEAN
from robustvit.utils.patterns import matching

# An estimate and its p-value, if there is one.
Difference = tuple[statistics.Estimate, float] | None


@dataclass(frozen=True)
class Comparison:
    """A row of comparisons.csv. `difference` is `target` minus `baseline`."""

    target: str
    baseline: str
    cell: str
    over: str  # images, or seeds
    unit: str  # points, or a norm
    difference: float
    ci_low: float
    ci_high: float
    p: float
    p_holm: float = 1.0
    verdict: str = ""
    sentence: str = ""


def parse_groups(texts: Sequence[str], targets: list[str]) -> dict[str, list[str]]:
    """Each text is NAME=GLOB,GLOB,… over the targets' names."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, _, patterns = text.partition("=")
        groups[name] = matching(targets, patterns.split(","))
        if len(groups[name]) < 2:
            raise RobustvitError(
                f"--group {text} must be NAME=GLOB,… and match two or more of {some_of(targets)}"
            )
    members = [target for group in groups.values() for target in group]
    if len(groups) == 1 or len(set(members)) < len(members):
        raise RobustvitError("--group needs two or more groups that share no target")
    if groups and (left_out := [target for target in targets if target not in members]):
        raise RobustvitError(f"no --group has {some_of(left_out)}")
    return groups


def compare(summary: Summary, is_doubted: Callable[[str, str], bool]) -> list[Comparison]:
    """Every pair in every cell. With groups, the groups are compared instead of their members.

    There is no verdict where `is_doubted(target, cell)` for either side.
    """
    groups = summary.manifest["groups"]
    rows = list(_all_pairs(summary))
    judged = []
    for row, p in zip(rows, statistics.holm([row.p for row in rows]), strict=True):
        sides = [t for name in (row.target, row.baseline) for t in groups.get(name, [name])]
        lone = [n for n in (row.target, row.baseline) if groups and len(seeds(summary, n)) < 2]
        if lone or (doubted := [target for target in sides if is_doubted(target, row.cell)]):
            why = f"{lone[0]} is one seed" if lone else f"the audit flags {some_of(doubted)}"
            sentence = f"There is no verdict in {row.cell}: {why}."
            judged.append(replace(row, p_holm=p, verdict="unreliable", sentence=sentence))
        else:
            judged.append(_judged(replace(row, p_holm=p), summary))
    return judged


def seeds(summary: Summary, group: str) -> list[str]:
    """The members of a group, without those that are copies of an earlier one."""
    models, distinct = summary.manifest["targets"], list[str]()
    for name in summary.manifest["groups"][group]:
        if not any(is_same_network(models[name], models[other]) for other in distinct):
            distinct.append(name)
    return distinct


def is_comparable(summary: Summary, targets: list[str], cell: str) -> bool:
    """All have finished the very same attacks: fewer would look more robust."""
    faced = {tuple(summary.sources(target, cell)) for target in targets}
    has_it = all((target, cell) in summary.verdicts for target in targets)
    return has_it and len(faced) == 1 and all(summary[t, cell].complete for t in targets)


def figure_of(summary: Summary, target: str, cell: str) -> float:
    """What a finished cell shows: an accuracy in percent, or a median distance."""
    result = summary[target, cell]
    if summary.cells[cell]["figure"] == "distance":
        return np.nan if result.median_distance is None else result.median_distance
    return 100 * float(summary.shown(target, cell).mean())


def _over_images(summary: Summary, target: str, baseline: str, cell: str) -> Difference:
    ours, theirs = (summary.shown(name, cell) for name in (target, baseline))
    if summary.cells[cell]["figure"] == "distance":  # clean accuracy has a comparison of its own
        both = summary.verdicts[target, CLEAN].robust & summary.verdicts[baseline, CLEAN].robust
        differs = both & (ours != theirs)
        changes = ours[differs] - theirs[differs]
        p = statistics.sign_test(int((changes > 0).sum()), int((changes < 0).sum()))
        return statistics.median(changes if len(changes) else np.zeros(1)), p
    # A random model wins or loses a share of an image.
    changes = ours.astype(float) - theirs
    won, lost = (float(side.clip(min=0).sum()) for side in (changes, -changes))
    p = statistics.sign_test(round(won), round(lost))
    return statistics.paired_difference(won, lost, summary.n), p


def _over_seeds(summary: Summary, ours: list[str], theirs: list[str], cell: str) -> Difference:
    samples = [[figure_of(summary, target, cell) for target in group] for group in (ours, theirs)]
    if not np.isfinite(samples[0] + samples[1]).all():
        return None
    if summary.cells[cell]["figure"] == "distance":
        return statistics.seed_difference(samples[0], samples[1], 1e-9)
    (value, low, high), p = statistics.seed_difference(samples[0], samples[1], 100 / summary.n)
    return (value, max(low, -100), min(high, 100)), p


def _all_pairs(summary: Summary) -> Iterator[Comparison]:
    groups = {name: seeds(summary, name) for name in summary.manifest["groups"]}
    sides = groups or {target: [target] for target in summary.manifest["asked"]}
    # mCE would only repeat the comparison of the mean accuracy.
    cells = [name for name, cell in summary.leading_cells.items() if cell["figure"] != "error"]
    for (baseline, target), name in product(combinations(sides, 2), cells):
        if not is_comparable(summary, sides[baseline] + sides[target], name):
            continue
        if groups:
            over, found = "seeds", _over_seeds(summary, sides[target], sides[baseline], name)
        else:
            over, found = "images", _over_images(summary, target, baseline, name)
        cell = summary.cells[name]
        unit = str(cell["norm"]) if cell["figure"] == "distance" else "points"
        if found:
            yield Comparison(target, baseline, name, over, unit, *found[0], found[1])


def _judged(row: Comparison, summary: Summary) -> Comparison:
    verdict = "better" if row.difference > 0 else "worse"
    sentence = f"{row.target} is {verdict} than {row.baseline} in {row.cell}."
    if row.p_holm >= statistics.LEVEL:
        verdict, size = "not distinguishable", f"n = {summary.n}"
        if row.over == "seeds":
            ours, theirs = (len(seeds(summary, name)) for name in (row.target, row.baseline))
            size = f"{ours} and {theirs} seeds"
        sentence = f"{row.target} and {row.baseline} are {verdict} in {row.cell} at {size}."
    return replace(row, verdict=verdict, sentence=sentence)
