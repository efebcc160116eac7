"""Reports as Markdown, in which a user's names stay text."""

import re
from collections.abc import Sequence

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.details import detail_tables
from robustvit.reporting.entries import Entry
from robustvit.reporting.method import caption, cautions, method
from robustvit.reporting.paper import PaperTable, paper_table
from robustvit.reporting.tables import Table, one_line, tables_by_kind
from robustvit.reporting.verdict import verdict


def markdown_text(text: str) -> str:
    # An underscore inside a word is no markup, and model names are full of them.
    escaped = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _grid(header: list[str], rows: list[list[str]], label_columns: int) -> list[str]:
    rule = ["---" if at < label_columns else "---:" for at in range(len(header))]
    return ["| " + " | ".join(cells) + " |" for cells in (header, rule, *rows)]


def markdown_table(table: Table) -> list[str]:
    header, *rows = (list(map(markdown_text, row)) for row in (table.header, *table.rows))
    return _grid(header, rows, table.label_columns)


def markdown_page(title: str, table: Table, lines: Sequence[str], pictures: Sequence[str]) -> str:
    parts = [f"# {title}", markdown_text(table.title), "\n".join(markdown_table(table))]
    parts += ["\n".join(f"- {markdown_text(line)}" for line in lines)]
    return "\n\n".join(parts + [f"![{name}]({name})" for name in pictures]) + "\n"


def paper_markdown(table: PaperTable) -> str:
    def figure(entry: Entry) -> str:
        text = f"**{entry.figure}**" if entry.is_best else entry.figure
        text += f"<sup>{','.join(entry.marks)}</sup>" if entry.marks else ""
        return f"{text} ({entry.interval})" if entry.interval else text

    header = ["Model", *(markdown_text(column.heading.title) for column in table.columns)]
    rows = [
        [markdown_text(model), *(figure(column.entries[at]) for column in table.columns)]
        for at, model in enumerate(table.models)
    ]
    parts = ["\n".join(_grid(header, rows, 1)), markdown_text(table.caption)]
    parts += [f"<sup>{mark}</sup> {markdown_text(text)}" for mark, text in table.footnotes.items()]
    return "\n\n".join(parts) + "\n"


def as_markdown(conclusions: Conclusions) -> str:
    summary, lines = conclusions.summary, ["# Robustness report", ""]
    lines += [
        paper_markdown(paper_table(conclusions)),
        "**Verdict.** " + markdown_text(" ".join(verdict(conclusions))),
        "",
    ]
    for caution in cautions(conclusions):
        lines += [f"> Note: {markdown_text(caution)}", ""]
    lines += [markdown_text(caption(summary)), ""]
    for table in (*tables_by_kind(conclusions), *detail_tables(conclusions)):
        lines += [f"## {markdown_text(table.title)}", "", *markdown_table(table), ""]
    lines += ["## Method", "", *(f"- {markdown_text(line)}" for line in method(summary))]
    return "\n".join(lines) + "\n"
