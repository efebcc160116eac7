"""The formats that `robustvit report` prints, and the files that a run writes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from robustvit.analysis.comparison import Comparison
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Result
from robustvit.reporting.corruptions import corruption_rows
from robustvit.reporting.html import as_html
from robustvit.reporting.latex import as_latex, paper_latex
from robustvit.reporting.leaderboard import submissions
from robustvit.reporting.markdown import as_markdown, paper_markdown
from robustvit.reporting.paper import PaperTable, paper_table
from robustvit.reporting.plots import plots
from robustvit.utils.files import atomic_write, csv_text, write_text

PLOT_FORMATS = ("png", "pdf")


def as_csv(conclusions: Conclusions) -> str:
    return _records(Result, conclusions.summary.rows)


FORMATS: dict[str, Callable[[Conclusions], str]] = {
    "md": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "html": as_html,
}


def paper_csv(table: PaperTable) -> str:
    """Figures stay numbers, so intervals and footnotes get columns of their own."""
    rows: list[dict[str, object]] = []
    for at, model in enumerate(table.models):
        row: dict[str, object] = {"Model": model}
        notes = []
        for column in table.columns:
            title, entry = column.heading.title, column.entries[at]
            value, low, high = (float(f"{v:.4g}") for v in entry.estimate or (float("nan"),) * 3)
            row[title] = value
            if any(each.spread for each in column.entries):
                row[f"{title}, sd"] = float(f"{high - value:.4g}") if entry.spread else ""
            elif any(each.interval for each in column.entries):
                row |= {f"{title}, low": low, f"{title}, high": high}
            notes += [f"{title}: unfinished."] if entry.is_unfinished else []
            notes += [f"{title}: {table.footnotes[mark]}" for mark in entry.marks]
        rows.append(row | {"Notes": " ".join(notes)})
    has_notes = any(row["Notes"] for row in rows)
    return csv_text([{k: v for k, v in row.items() if has_notes or k != "Notes"} for row in rows])


def write_plots(conclusions: Conclusions, folder: Path) -> dict[str, bytes]:
    """Returns the PNG pictures, by their titles."""
    pictures = {}
    for plot in plots(conclusions):
        files = plot.files(*PLOT_FORMATS)
        for kind, content in files.items():
            with atomic_write(folder / f"{plot.name}.{kind}") as stream:
                stream.write(content)
        pictures[plot.title] = files["png"]
    return pictures


def write_reports(conclusions: Conclusions) -> None:
    summary, table, pictures = conclusions.summary, paper_table(conclusions), {}
    if summary.complete:
        pictures = write_plots(conclusions, summary.folder / "plots")
    else:  # an older plot must not pass for this run's
        for name in (f"{p.name}.{kind}" for p in plots(conclusions) for kind in PLOT_FORMATS):
            (summary.folder / "plots" / name).unlink(missing_ok=True)
    findings = [
        {"target": target, "check": check, "status": finding.status, "detail": finding.detail}
        for (target, check), finding in conclusions.findings.items()
    ]
    others = submissions(conclusions)
    if rows := corruption_rows(summary):
        others["corruptions.csv"] = csv_text(rows)
    for name, text in {
        **others,
        "results.csv": as_csv(conclusions),
        "worst_case.csv": _records(Result, summary.worst_cases),
        "comparisons.csv": _records(Comparison, conclusions.comparisons),
        "audit.csv": csv_text(findings),
        "paper_table.tex": paper_latex(table),
        "paper_table.md": paper_markdown(table),
        "paper_table.csv": paper_csv(table),
        "report.md": as_markdown(conclusions),
        "report.html": as_html(conclusions, pictures),
    }.items():
        write_text(summary.folder / name, text)


def _records(kind: type, records: Sequence[object]) -> str:
    def rounded(column: str, value: object) -> object:
        return float(f"{value:.6g}") if isinstance(value, float) and column != "eps" else value

    rows = [{key: rounded(key, value) for key, value in vars(r).items()} for r in records]
    return csv_text(rows, [field.name for field in fields(kind)])
