"""Reports as Markdown, in which a user's names stay text."""

import re
from collections.abc import Sequence

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.details import detail_tables
from robustvit.reporting.method import caption, cautions, method
from robustvit.reporting.tables import Table, one_line, paper_tables
from robustvit.reporting.verdict import verdict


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


def as_markdown(conclusions: Conclusions) -> str:
    summary, lines = conclusions.summary, ["# Robustness report", ""]
    lines += ["**Verdict.** " + markdown_text(" ".join(verdict(conclusions))), ""]
    for caution in cautions(conclusions):
        lines += [f"> Note: {markdown_text(caution)}", ""]
    lines += [markdown_text(caption(summary)), ""]
    for table in (*paper_tables(conclusions), *detail_tables(conclusions)):
        lines += [f"## {markdown_text(table.title)}", "", *markdown_table(table), ""]
    lines += ["## Method", "", *(f"- {markdown_text(line)}" for line in method(summary))]
    return "\n".join(lines) + "\n"
