"""The tables as LaTeX, in which a user's names stay text."""

import logging
import math
import re

from robustvit.analysis.conclusions import Conclusions
from robustvit.errors import RobustvitError, some_of, suggestion
from robustvit.reporting.blocks import blocks, by_group, columns_width, names_width, text_width
from robustvit.reporting.entries import Entry
from robustvit.reporting.method import caption, cautions
from robustvit.reporting.paper import Column, PaperTable, paper_table
from robustvit.reporting.tables import one_line, tables_by_kind

log = logging.getLogger(__name__)
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be read as its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{"–": "--", "−": "$-$", "ε": r"$\epsilon$", "∞": r"$_\infty$", "×": r"$\times$"},
    **{"±": r"$\pm$", "σ": r"$\sigma$"},
}
DEFAULT_LABEL = "tab:robustness"
# In ems: the width of a column and of the whole text, in the narrowest of the usual classes.
PAGES = {"two-column": (21.5, 45.0), "one-column": (34.5, 34.5)}
# Further blocks go into another float, since a float cannot break across pages.
MAX_LINES_IN_A_FLOAT = 38
OTHER_ENGINE = "Compile with XeLaTeX or LuaLaTeX"
# Beyond ASCII, pdflatex's default fonts have most accented Latin letters, and little else.
NEEDS_UNICODE_ENGINE = re.compile("[^\\x00-\\x7fÀ-ž]|[ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")


def latex_text(text: str) -> str:
    # TeX would join a name's -- into a dash.
    parts = re.split(r"(?<=-)(?=-)", one_line(text))
    return "{}".join(part.translate(str.maketrans(LATEX_SIGNS)) for part in parts)


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def paper_latex(table: PaperTable, label: str = DEFAULT_LABEL, page: str = "two-column") -> str:
    if page not in PAGES:
        raise RobustvitError(f"the page {page} is unknown; {suggestion(page, PAGES)}")
    return _document(["% Needs \\usepackage{booktabs}", *_paper_floats(table, label, *PAGES[page])])


def _paper_floats(table: PaperTable, label: str, column: float, page: float) -> list[str]:
    """At normal size: in one column if it fits, or else across the page, in as many blocks."""
    if not re.fullmatch(r"[A-Za-z0-9:._/+-]+", label):
        raise RobustvitError(f"the label {label!r} may have only letters, digits and :._/+-")
    is_narrow = column == page or names_width(table, page) + columns_width(table.columns) <= column
    kind, room = "table" if is_narrow else "table*", names_width(table, page)
    # The heading and the rules, then each model's name, which may wrap, and its intervals.
    height = 4 + sum(math.ceil(1.1 * text_width(name) / room - 0.1) for name in table.models)
    height += len(table.models) * any(e.interval for c in table.columns for e in c.entries)
    parts, count = blocks(table, page), max(MAX_LINES_IN_A_FLOAT // height, 1)
    tabulars = ["\n".join(_tabular(table, block, room, fills=len(parts) > 1)) for block in parts]
    floats = [tabulars[start : start + count] for start in range(0, len(parts), count)]
    notes = [rf"$^\mathrm{{{mark}}}$\,{latex_text(text)}" for mark, text in table.footnotes.items()]
    found = []
    for at, body in enumerate(floats):
        caption = rf"Table~\ref{{{label}}}, continued." if at else latex_text(table.caption)
        found += [
            rf"\begin{{{kind}}}[tp]",
            r"\centering\setlength{\tabcolsep}{0.4em}",
            rf"\caption{{{caption}}}",
            rf"\label{{{f'{label}-{at + 1}' if at else label}}}",
            r"\smallskip",
            "\n\\par\\medskip\n".join(body),
            *([r"\par\smallskip{\footnotesize", *notes, r"\par}"] if notes else []),
            rf"\end{{{kind}}}",
        ]
    return found


def _tabular(table: PaperTable, columns: list[Column], room: float, fills: bool) -> list[str]:
    """`room` is the width that the models' names may take. With `fills`, it spans the page."""
    wraps = max(map(text_width, table.models)) > room
    first = f"p{{{room:.1f}em}}" if wraps else "l"
    kind, start_of = (
        ("tabular*", r"{\linewidth}{@{\extracolsep{\fill}}") if fills else ("tabular", "{@{}")
    )
    lines = [rf"\begin{{{kind}}}{start_of}{first}{'c' * len(columns)}@{{}}}}", r"\toprule"]
    titles, rules, start = [""], "", 2
    for group, members in by_group(columns):
        end = start + len(members) - 1
        # The table has no margin at its right edge.
        edge, trim = ("@{}", "l") if end > len(columns) else ("", "lr")
        spanning = rf"\multicolumn{{{len(members)}}}{{c{edge}}}{{{latex_text(group)}}}"
        titles.append(spanning if len(members) > 1 else latex_text(group))
        rules += rf"\cmidrule({trim}){{{start}-{end}}}" if group else ""
        start = end + 1
    lines += [_row(titles), rules] if rules else []
    lines += [_row(["Model", *(latex_text(c.heading.name) for c in columns)]), r"\midrule"]
    for at, model in enumerate(table.models):
        entries = [column.entries[at] for column in columns]
        pieces = map(latex_text, re.findall(r"[^/_.]{1,20}[/_.]?|.", model))
        name = r"\raggedright " + r"\allowbreak{}".join(pieces) if wraps else latex_text(model)
        lines.append(_row([name, *map(_figure, entries)]))
        if any(each.interval for each in entries):
            spans = (latex_text(f"({each.interval})" if each.interval else "") for each in entries)
            lines.append(_row(["", *(rf"{{\footnotesize {span}}}" for span in spans)]))
    return [*lines, r"\bottomrule", rf"\end{{{kind}}}"]


def _figure(entry: Entry) -> str:
    text = rf"\textbf{{{latex_text(entry.figure)}}}" if entry.is_best else latex_text(entry.figure)
    return text + (rf"$^\mathrm{{{','.join(entry.marks)}}}$" if entry.marks else "")


def as_latex(conclusions: Conclusions) -> str:
    """The paper's table, then one for each kind of attack, with the differences."""

    def line(cells: list[str]) -> str:
        return _row(list(map(latex_text, cells)))

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        *(f"% {one_line(c)}" for c in cautions(conclusions)),
        *_paper_floats(paper_table(conclusions), DEFAULT_LABEL, *PAGES["one-column"]),
    ]
    for table in tables_by_kind(conclusions):
        columns = ("l" * table.label_columns).ljust(len(table.header), "r")
        lines += [
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(f'{table.title}. {caption(conclusions.summary)}')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return _document(lines)


def _document(lines: list[str]) -> str:
    if letters := NEEDS_UNICODE_ENGINE.findall("".join(n for n in lines if not n.startswith("%"))):
        needs = (
            f"{OTHER_ENGINE}, and a font that has {some_of(dict.fromkeys(letters))}"
            r" (\usepackage{fontspec}\setmainfont{...}); pdflatex lacks those letters."
        )
        lines = [f"% {needs}", *lines]
    return "\n".join(lines) + "\n"


def warn_of_engine(text: str) -> None:
    """If `text` is LaTeX that pdflatex cannot compile."""
    if text.startswith(f"% {OTHER_ENGINE}"):
        log.warning("%s", text.partition("\n")[0].removeprefix("% "))
