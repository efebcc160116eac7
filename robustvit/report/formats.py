"""Markdown, CSV, LaTeX and HTML. In each, a user's names stay text."""

import csv
import logging
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from io import StringIO

from jinja2 import Environment, PackageLoader

from robustvit.errors import some_of
from robustvit.files import as_spreadsheet_text, write_text
from robustvit.report.content import Content
from robustvit.report.details import detail_tables
from robustvit.report.method import caption, cautions, method
from robustvit.report.plots import plots
from robustvit.report.tables import Table, paper_tables
from robustvit.results.comparison import Comparison
from robustvit.results.gallery import Example, read_example
from robustvit.results.summary import Result, Summary

log = logging.getLogger(__name__)
MOST_EXAMPLES = 12
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be read as its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{"–": "--", "−": "$-$", "ε": r"$\epsilon$", "∞": r"$_\infty$", "×": r"$\times$"},
}
# Beyond ASCII, pdflatex's default fonts have most accented Latin letters, and little else.
NEEDS_UNICODE_ENGINE = re.compile("[^\\x00-\\x7fÀ-ž]|[ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def markdown_text(text: str) -> str:
    # An underscore inside a word is no markup, and model names are full of them.
    escaped = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(table: Table) -> list[str]:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(map(markdown_text, cells)) + " |"

    rule = ["---" if at < table.label_columns else "---:" for at in range(len(table.header))]
    return [line(table.header), line(rule), *map(line, table.rows)]


def markdown_page(title: str, table: Table, lines: Sequence[str], pictures: Sequence[str]) -> str:
    parts = [f"# {title}", markdown_text(table.title), "\n".join(markdown_table(table))]
    parts += ["\n".join(f"- {markdown_text(line)}" for line in lines)]
    return "\n\n".join(parts + [f"![{name}]({name})" for name in pictures]) + "\n"


def as_markdown(content: Content) -> str:
    summary, lines = content.summary, ["# Robustness report", ""]
    lines += ["**Verdict.** " + markdown_text(" ".join(content.verdict())), ""]
    for caution in cautions(content):
        lines += [f"> Note: {markdown_text(caution)}", ""]
    lines += [markdown_text(caption(summary)), ""]
    for table in (*paper_tables(content), *detail_tables(content)):
        lines += [f"## {markdown_text(table.title)}", "", *markdown_table(table), ""]
    lines += ["## Method", "", *(f"- {markdown_text(line)}" for line in method(summary))]
    return "\n".join(lines) + "\n"


def _csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    def text(column: str, value: object) -> object:
        if isinstance(value, float) and column != "eps":
            return float(f"{value:.6g}")
        return as_spreadsheet_text(value) if isinstance(value, str) else value

    stream = StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(text, columns, row) for row in rows)
    return stream.getvalue()


def _records(kind: type, rows: Sequence[object]) -> str:
    return _csv([field.name for field in fields(kind)], (vars(row).values() for row in rows))


def as_csv(content: Content) -> str:
    return _records(Result, content.summary.rows)


def latex_text(text: str) -> str:
    # TeX would join a name's -- into a dash.
    parts = re.split(r"(?<=-)(?=-)", one_line(text))
    return "{}".join(part.translate(str.maketrans(LATEX_SIGNS)) for part in parts)


def as_latex(content: Content) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(latex_text, cells)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        *(f"% {one_line(c)}" for c in cautions(content)),
    ]
    for table in paper_tables(content):
        columns = ("l" * table.label_columns).ljust(len(table.header), "r")
        lines += [
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(f'{table.title}. {caption(content.summary)}')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    if letters := NEEDS_UNICODE_ENGINE.findall("".join(n for n in lines if not n.startswith("%"))):
        needs = (
            "Compile with XeLaTeX or LuaLaTeX, and a font that has "
            f"{some_of(dict.fromkeys(letters))}"
            r" (\usepackage{fontspec}\setmainfont{...}); pdflatex lacks those letters."
        )
        log.warning("%s", needs)
        lines.insert(0, f"% {needs}")
    return "\n".join(lines) + "\n"


def _gallery(content: Content) -> list[tuple[Example, bytes]]:
    """For each target, examples spread evenly over its cells."""
    summary, shown = content.summary, []
    room = max(MOST_EXAMPLES // len(content.targets), 1)
    for target in content.targets:
        kept = (read_example(f, target, cell) for cell in summary.cells for f in summary.folders)
        examples = list({found[0].cell: found for found in kept if found}.values())
        shown += examples[:: max(-(-len(examples) // room), 1)]
    return shown


def as_html(content: Content) -> str:
    summary = content.summary
    templates = Environment(loader=PackageLoader("robustvit.report", ""), autoescape=True)
    templates.filters["base64"] = lambda data: b64encode(data).decode()
    return templates.get_template("report.html").render(
        verdict=content.verdict(),
        caption=caption(summary),
        cautions=cautions(content),
        tables=paper_tables(content),
        plots=list(plots(summary)),
        gallery=_gallery(content),
        details=detail_tables(content),
        method=method(summary),
    )


FORMATS: dict[str, Callable[[Content], str]] = {
    "md": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "html": as_html,
}


def write_reports(summary: Summary) -> None:
    content = Content(summary)
    findings = ((*key, finding.status, finding.detail) for key, finding in content.findings.items())
    for name, text in {
        "results.csv": as_csv(content),
        "worst_case.csv": _records(Result, summary.worst_cases),
        "comparisons.csv": _records(Comparison, content.comparisons),
        "audit.csv": _csv(("target", "check", "status", "detail"), findings),
        "report.md": as_markdown(content),
        "report.html": as_html(content),
    }.items():
        write_text(summary.folder / name, text)
