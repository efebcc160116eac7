"""What a run comes to: its verdict, its flags, and whether it passes a gate."""

from functools import cache, cached_property

from robustvit.errors import some_of
from robustvit.results.audit import audit
from robustvit.results.budgets import distance_text
from robustvit.results.comparison import Comparison, compare
from robustvit.results.evidence import Finding
from robustvit.results.reach import falls_short, reach_text
from robustvit.results.summary import Result, Summary
from robustvit.results.worst_case import is_unbounded


class Content:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.targets: list[str] = list(summary.manifest["asked"])
        # Every pair of targets asks again.
        self.is_doubted = cache(self._is_doubted)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return compare(self.summary, self.is_doubted)

    @cached_property
    def comparison_of(self) -> dict[tuple[str, str, str | None], Comparison]:
        """By target, baseline and cell."""
        return {(row.target, row.baseline, row.cell): row for row in self.comparisons}

    @cached_property
    def findings(self) -> dict[tuple[str, str], Finding]:
        return audit(self.summary)

    @cached_property
    def flags(self) -> dict[tuple[str, str], Finding]:
        return {key: finding for key, finding in self.findings.items() if finding.status == "flag"}

    def flags_on(self, target: str, cell: str) -> dict[str, Finding]:
        """By check. A worst case has the flags of all its attacks."""
        members = set(self.summary.members(target, cell))
        return {
            check: flag
            for (name, check), flag in self.flags.items()
            if name == target and not members.isdisjoint(flag.cells)
        }

    def _is_doubted(self, target: str, cell: str) -> bool:
        return bool(self.flags_on(target, cell))

    def shortfall(self, target: str, cell: str) -> str | None:
        """How far the steps go, if no attack of many steps reaches this cell's budget."""
        cells = self.summary.cells
        attacks = (cells[name] for name in self.summary.members(target, cell))
        own = [a for a in attacks if a["eps"] in (None, cells[cell]["eps"])]
        if not (short := list(filter(falls_short, own))) or any(
            attack["steps"] != 1 and attack["threat"] == cells[cell]["threat"]
            for attack in own
            if attack not in short
        ):
            return None
        return reach_text(max(short, key=lambda attack: attack["reach"] or 0))

    def gated(self, target: str) -> list[Result]:
        """The finished cells whose figure is an accuracy that one would want to be high."""
        summary = self.summary
        rows = [
            r for r in (*summary.worst_cases, *summary.rows) if r.target == target and r.complete
        ]
        cells = (summary.cells[row.cell] for row in rows)
        return [
            r
            for r, c in zip(rows, cells, strict=True)
            if c["figure"] != "distance" and not is_unbounded(c)
        ]

    def verdict(self) -> list[str]:
        return [*map(self._about, self.targets), *self._about_pairs(), self._about_the_audit()]

    def _about(self, target: str) -> str:
        if not (clean := self.summary[target, "clean"]).complete:
            return f"{target} is not measured yet."
        text = f"{target} gets {clean.accuracy:.1f}% of {clean.n:,} clean images right"
        if not self.summary.labelled:
            text = f"{target} keeps {clean.accuracy:.1f}% of its own {clean.n:,} clean predictions"
        attacked = [row for row in self.gated(target) if row.norm]
        if attacked:
            lowest = min(attacked, key=lambda row: (row.accuracy, row.eps is None, row.eps))
            text += f", and {lowest.accuracy:.1f}% at its lowest, in {lowest.cell}"
            if lowest.correct and (reach := self.shortfall(target, lowest.cell)):
                text += f", whose steps reach only {reach}"
        medians = [
            f"{distance_text(row.median_distance, row.norm)} in {row.cell}"
            for row in self.summary.rows
            if row.target == target
            and row.norm
            and row.median_distance
            and self.summary.cells[row.cell]["figure"] == "distance"
        ]
        return text + "." + f" Its median perturbation is {' and '.join(medians)}." * bool(medians)

    def _about_pairs(self) -> list[str]:
        pairs: dict[tuple[str, str], list[Comparison]] = {}
        for row in self.comparisons:
            pairs.setdefault((row.target, row.baseline), []).append(row)
        lines = []
        for (target, baseline), rows in pairs.items():
            where = {v: [row.cell for row in rows if row.verdict == v] for v in ("better", "worse")}
            clear = [
                f"{v} than {baseline} in {some_of(cells)}" for v, cells in where.items() if cells
            ]
            unclear, doubted = (
                sum(row.verdict == v for row in rows) for v in ("not distinguishable", "unreliable")
            )
            size = "with these seeds" if rows[0].over == "seeds" else f"at n = {self.summary.n:,}"
            if clear:
                lines.append(f"{target} is {', and '.join(clear)}.")
            if unclear:
                share = f"{unclear} of the {len(rows)} cells that they share"
                lines.append(f"{target} and {baseline} are not distinguishable {size} in {share}.")
            if doubted:
                lines.append(f"{doubted} of their cells have no verdict; comparisons.csv says why.")
        return lines

    def _about_the_audit(self) -> str:
        if self.flags:
            return (
                "The audit flags "
                + some_of(f"{check} for {target}" for target, check in self.flags)
                + "."
            )
        ran = sum(finding.status == "pass" for finding in self.findings.values())
        rest = "; --suite audit runs the rest" if ran < len(self.findings) else ""
        return (
            f"The audit passed all that it could run: {ran} of {len(self.findings)} checks{rest}."
        )

    def gate_failure(self, least: float) -> str | None:
        """Why a CI gate at `least` percent should fail."""
        if not self.summary.complete:
            return "the run is unfinished"
        if not self.summary.labelled:
            return "the images have no labels, so there is no accuracy to gate on"
        for (target, check), finding in self.flags.items():
            if not finding.is_mended:
                return f"the audit flags {check} for {target}"
        rows = [row for target in self.targets for row in self.gated(target)]
        if len(self.summary.cells) > 1 and not any(row.norm for row in rows):
            return "these attacks give no accuracy to gate on; add --suite fast"
        lowest = min(rows, key=lambda row: row.accuracy or 0)
        if (lowest.accuracy or 0) < least:
            return f"{lowest.target} has {lowest.accuracy:.2f}% in {lowest.cell}, under {least:g}%"
        return None
