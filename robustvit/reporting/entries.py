"""One figure of a table: its value, its interval, and the reasons to doubt it."""

import math
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np

from robustvit.analysis.audit.checks import MEANINGS
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.statistics import Estimate, interval, mean_with_interval, median
from robustvit.analysis.summary import Summary
from robustvit.threats.base import THREATS, norm_names
from robustvit.threats.budgets import distance_text


@dataclass(frozen=True)
class Entry:
    text: str
    # Such as 71.1–86.7.
    interval: str = ""
    # None if the figure is missing or unfinished.
    estimate: Estimate | None = None
    # Over seeds, the standard deviation. `estimate` then spans it on both sides.
    spread: str = ""
    is_unfinished: bool = False
    is_best: bool = False
    # The letters of its footnotes.
    marks: tuple[str, ...] = ()

    @property
    def figure(self) -> str:
        return f"{self.text} ± {self.spread}" if self.spread else self.text

    def __str__(self) -> str:
        return f"{self.figure} ({self.interval})" if self.interval else self.figure


MISSING = Entry("–")


def distance_entry(estimate: Estimate, norm: str, sign: str = "") -> Entry:
    low, high = (distance_text(end, norm, sign).removesuffix("/255") for end in estimate[1:])
    return Entry(
        distance_text(estimate[0], norm, sign),
        f"{low} to {high}" if sign else f"{low}–{high}",
        estimate,
    )


def entry(summary: Summary, target: str, cell_id: str) -> Entry:
    if (target, cell_id) not in summary.verdicts:
        return MISSING
    if not (result := summary[target, cell_id]).complete:
        return Entry("unfinished", f"{result.n} of {summary.n}", is_unfinished=True)
    shown, cell = summary.shown(target, cell_id), summary.cells[cell_id]
    if cell["figure"] == "distance":
        attacked = shown[summary.verdicts[target, cell_id].clean_correct]
        middle, low, high = median(attacked if len(attacked) else shown)
        return distance_entry((middle, max(low, 0), high), str(cell["norm"]))
    if cell["figure"] == "error":
        mean, low, high = mean_with_interval(100 * shown)
        return Entry(
            f"{mean:.1f}", "" if math.isnan(low) else f"{low:.1f}–{high:.1f}", (mean, low, high)
        )
    share = float(shown.mean())
    low, high = interval(round(share * result.n), result.n)
    return Entry(f"{100 * share:.1f}", f"{low:.1f}–{high:.1f}", (100 * share, low, high))


def over_seeds(summary: Summary, targets: list[str], cell_id: str) -> Entry:
    """One target's own entry, or the mean and the standard deviation of several."""
    entries = [entry(summary, target, cell_id) for target in targets]
    values = [each.estimate[0] for each in entries if each.estimate]
    if len(entries) == 1 or len(values) < len(entries):
        return next((each for each in entries if not each.estimate), entries[0])
    if not np.isfinite(values).all():
        return MISSING
    mean, spread, cell = (
        float(np.mean(values)),
        float(np.std(values, ddof=1)),
        summary.cells[cell_id],
    )
    texts = [
        distance_text(value, str(cell["norm"])) if cell["figure"] == "distance" else f"{value:.1f}"
        for value in (mean, spread)
    ]
    return Entry(texts[0], "", (mean, mean - spread, mean + spread), spread=texts[1])


def full_text(summary: Summary, target: str, cell_id: str) -> str:
    """With its interval and, for an attack without a budget, the distance that it needed."""
    found = entry(summary, target, cell_id)
    if found.estimate and summary.cells[cell_id]["figure"] != "distance":
        result = summary[target, cell_id]
        if result.norm in norm_names() and result.eps is None and result.median_distance:
            distance = distance_text(result.median_distance, result.norm)
            return f"{found}, {THREATS[result.norm].title} {distance}"
    return str(found)


def _has_figure(summary: Summary, target: str, cell_id: str) -> bool:
    return (target, cell_id) in summary.verdicts and summary[target, cell_id].complete


def text_with_flags(conclusions: Conclusions, target: str, cell_id: str | None) -> str:
    """For a table that has the room to spell every doubt out."""
    summary = conclusions.summary
    if cell_id is None:
        return MISSING.text
    text = full_text(summary, target, cell_id)
    if not _has_figure(summary, target, cell_id):
        return text
    if errors := summary[target, cell_id].errors:
        text += f" UNRELIABLE: {errors} errors."
    if reach := conclusions.shortfall(target, cell_id):
        text += f" SHORT: steps reach {reach}."
    checks_by_advice: dict[str, list[str]] = {}
    for check, flag in conclusions.flags_on(target, cell_id).items():
        checks_by_advice.setdefault(flag.advice, []).append(check)
    flags = (f" FLAG {', '.join(checks)}: {advice}." for advice, checks in checks_by_advice.items())
    return text + "".join(flags)


class Footnotes:
    """Gives each doubt a letter. With `advises`, a footnote also says what to do next."""

    def __init__(self, conclusions: Conclusions, advises: bool = False) -> None:
        self._conclusions, self._advises = conclusions, advises
        self._letters: dict[str, str] = {}

    def marks(self, target: str, cell_id: str) -> tuple[str, ...]:
        return tuple(sorted(map(self._letter, self._doubts(target, cell_id))))

    def marks_of_any(self, targets: list[str], cell_id: str) -> tuple[str, ...]:
        """A mean over seeds has the doubts of each of them."""
        return tuple(sorted({mark for target in targets for mark in self.marks(target, cell_id)}))

    def by_letter(self) -> dict[str, str]:
        return {letter: text for text, letter in self._letters.items()}

    def _letter(self, text: str) -> str:
        rounds, at = divmod(len(self._letters), len(ascii_lowercase))
        return self._letters.setdefault(text, ascii_lowercase[at] * (rounds + 1))

    def _doubts(self, target: str, cell_id: str) -> list[str]:
        conclusions, texts = self._conclusions, []
        if not _has_figure(conclusions.summary, target, cell_id):
            return []
        flags = conclusions.flags_on(target, cell_id)
        for check, flag in flags.items():
            advice = f" Next: {flag.advice}." if self._advises else ""
            texts.append(f"Flagged by the audit: {MEANINGS[check]}.{advice}")
        if conclusions.summary[target, cell_id].errors and "gradients" not in flags:
            texts.append("Some images have no reliable verdict.")
        if reach := conclusions.shortfall(target, cell_id):
            texts.append(f"The attack's steps reach only {reach}, short of the budget.")
        return texts
