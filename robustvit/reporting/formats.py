"""The formats that `robustvit report` prints, and the files that a run writes."""

from collections.abc import Sequence
from dataclasses import fields

from robustvit.analysis.comparison import Comparison
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Result, Summary
from robustvit.reporting.html import as_html
from robustvit.reporting.latex import as_latex
from robustvit.reporting.markdown import as_markdown
from robustvit.utils.files import csv_text, write_text


def as_csv(conclusions: Conclusions) -> str:
    return _records(Result, conclusions.summary.rows)


FORMATS = {"md": as_markdown, "csv": as_csv, "latex": as_latex, "html": as_html}


def write_reports(summary: Summary) -> None:
    conclusions = Conclusions(summary)
    findings = [
        {"target": target, "check": check, "status": finding.status, "detail": finding.detail}
        for (target, check), finding in conclusions.findings.items()
    ]
    for name, text in {
        "results.csv": as_csv(conclusions),
        "worst_case.csv": _records(Result, summary.worst_cases),
        "comparisons.csv": _records(Comparison, conclusions.comparisons),
        "audit.csv": csv_text(findings),
        "report.md": as_markdown(conclusions),
        "report.html": as_html(conclusions),
    }.items():
        write_text(summary.folder / name, text)


def _records(kind: type, records: Sequence[object]) -> str:
    def rounded(column: str, value: object) -> object:
        return float(f"{value:.6g}") if isinstance(value, float) and column != "eps" else value

    rows = [{key: rounded(key, value) for key, value in vars(r).items()} for r in records]
    return csv_text(rows, [field.name for field in fields(kind)])
