"""What the audit's checks look at, and what they answer."""

from dataclasses import dataclass

from robustvit.analysis.summary import Result, Summary
from robustvit.runs.manifest import CellRecord, is_attack

USE_FAST = "use --suite fast"


@dataclass(frozen=True)
class Finding:
    status: str  # pass, flag or skipped
    detail: str
    cells: tuple[str, ...] = ()
    advice: str = ""
    # The run has already worked around it, so the figures stand.
    is_handled: bool = False


class Evidence:
    def __init__(self, summary: Summary, target: str) -> None:
        self.summary, self.target = summary, target
        self.probe = summary.manifest["targets"][target]["probe"]
        self.gradient = summary.manifest["targets"][target]["gradient"]
        finished = (row for row in summary.rows if row.target == target and row.complete)
        self.rows = [row for row in finished if is_attack(self.cell(row))]
        self.white_box = [row for row in self.rows if self.threat(row) == "white-box"]
        self.iterative = [row for row in self.white_box if row.eps and row.steps != 1]
        self.adaptive = [row for row in self.white_box if self.cell(row)["adaptive"]]
        # Random starts and near ties move a few images either way.
        self.slack = 2 + 0.02 * summary.n

    def cell(self, row: Result) -> CellRecord:
        return self.summary.cells[row.cell]

    def threat(self, row: Result) -> str:
        return self.cell(row)["threat"]

    def is_thorough(self, row: Result) -> bool:
        """Untargeted, and with steps enough to cross its ball."""
        reach = self.cell(row)["reach"]
        reaches = reach is None or reach >= 1.25 * (row.eps or 0) * (1 - 1e-6)
        return reaches and row.target_success is None


def ids(rows: list[Result]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(row.cell for row in rows))


def needs(what: str) -> Finding:
    return Finding("skipped", f"It needs {what}; --suite audit has that.")
