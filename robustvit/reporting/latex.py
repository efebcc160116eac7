"""The tables as LaTeX, in which a user's names stay text."""

import logging
import re

from robustvit.analysis.conclusions import Conclusions
from robustvit.errors import some_of
from robustvit.reporting.method import caption, cautions
from robustvit.reporting.tables import one_line, paper_tables

log = logging.getLogger(__name__)
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be read as its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{"–": "--", "−": "$-$", "ε": r"$\epsilon$", "∞": r"$_\infty$", "×": r"$\times$"},
}
# Beyond ASCII, pdflatex's default fonts have most accented Latin letters, and little else.
NEEDS_UNICODE_ENGINE = re.compile("[^\\x00-\\x7fÀ-ž]|[ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")


def latex_text(text: str) -> str:
    # TeX would join a name's -- into a dash.
    parts = re.split(r"(?<=-)(?=-)", one_line(text))
    return "{}".join(part.translate(str.maketrans(LATEX_SIGNS)) for part in parts)


def as_latex(conclusions: Conclusions) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(latex_text, cells)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        *(f"% {one_line(c)}" for c in cautions(conclusions)),
    ]
    for table in paper_tables(conclusions):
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
    if letters := NEEDS_UNICODE_ENGINE.findall("".join(n for n in lines if not n.startswith("%"))):
        needs = (
            "Compile with XeLaTeX or LuaLaTeX, and a font that has "
            f"{some_of(dict.fromkeys(letters))}"
            r" (\usepackage{fontspec}\setmainfont{...}); pdflatex lacks those letters."
        )
        log.warning("%s", needs)
        lines.insert(0, f"% {needs}")
    return "\n".join(lines) + "\n"
