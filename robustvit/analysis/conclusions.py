"""The comparisons and the audit of a run, and which cells they cast doubt on."""

from functools import cached_property

from robustvit.analysis.audit.checks import audit
from robustvit.analysis.audit.evidence import Finding
from robustvit.analysis.comparison import Comparison, compare, seeds
from robustvit.analysis.reach import falls_short, reach_text
from robustvit.analysis.summary import Result, Summary
from robustvit.threats.budgets import is_unbounded


class Conclusions:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.targets: list[str] = list(summary.manifest["asked"])
        # What is compared, with its targets: each group of seeds, or else each target alone.
        groups = summary.manifest["groups"]
        self.sides = {name: seeds(summary, name) for name in groups} or {
            t: [t] for t in self.targets
        }
        # Every pair of targets asks again.
        self._doubted: dict[tuple[str, str], bool] = {}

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

    def is_doubted(self, target: str, cell: str) -> bool:
        if (target, cell) not in self._doubted:
            self._doubted[target, cell] = bool(self.flags_on(target, cell))
        return self._doubted[target, cell]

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

    def accuracy_rows(self, target: str) -> list[Result]:
        """The finished cells whose figure is an accuracy that one would want to be high."""
        summary = self.summary
        own = (r for r in (*summary.worst_cases, *summary.rows) if r.target == target)
        rows = (row for row in own if row.complete and not is_unbounded(row.norm, row.eps))
        return [row for row in rows if summary.cells[row.cell]["figure"] != "distance"]
