"""Markdown, CSV, LaTeX and HTML. In each, a user's names stay text."""

import csv
import re
from collections.abc import Callable
from dataclasses import fields
from io import StringIO

from jinja2 import Environment, PackageLoader

from robustvit.files import as_spreadsheet_text, write_text
from robustvit.report.method import caption, cautions, method
from robustvit.report.tables import Table, paper_tables
from robustvit.results.summary import Result, Summary

LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be read as its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"–": "--", "−": "$-$", "ε": r"$\epsilon$", "∞": r"$_\infty$", "×": r"$\times$"},
}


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


def as_markdown(summary: Summary) -> str:
    lines = ["# Robustness report", "", markdown_text(caption(summary)), ""]
    for caution in cautions(summary):
        lines += [f"> Note: {markdown_text(caution)}", ""]
    for table in paper_tables(summary):
        lines += [f"## {table.title}", "", *markdown_table(table), ""]
    lines += ["## Method", "", *(f"- {markdown_text(line)}" for line in method(summary))]
    return "\n".join(lines) + "\n"


def as_csv(summary: Summary) -> str:
    def text(column: str, value: object) -> object:
        if isinstance(value, float) and column != "eps":
            return round(value, 4)
        return as_spreadsheet_text(value) if isinstance(value, str) else value

    stream = StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(field.name for field in fields(Result))
    writer.writerows([text(*item) for item in vars(row).items()] for row in summary.rows)
    return stream.getvalue()


def latex_text(text: str) -> str:
    return one_line(text).translate(str.maketrans(LATEX_SIGNS))


def as_latex(summary: Summary) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(latex_text, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}", *(f"% {one_line(c)}" for c in cautions(summary))]
    for table in paper_tables(summary):
        columns = ("l" * table.label_columns).ljust(len(table.header), "r")
        lines += [
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(f'{table.title}. {caption(summary)}')}}}",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def as_html(summary: Summary) -> str:
    templates = Environment(loader=PackageLoader("robustvit.report", ""), autoescape=True)
    return templates.get_template("report.html").render(
        caption=caption(summary),
        cautions=cautions(summary),
        tables=paper_tables(summary),
        method=method(summary),
    )


FORMATS: dict[str, Callable[[Summary], str]] = {
    "md": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "html": as_html,
}


def write_reports(summary: Summary) -> None:
    write_text(summary.folder / "results.csv", as_csv(summary))
    write_text(summary.folder / "report.md", as_markdown(summary))
