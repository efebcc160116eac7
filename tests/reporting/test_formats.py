import csv
import re
import shutil
import subprocess
from html.parser import HTMLParser
from io import StringIO
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from toys import (
    digit_dataset,
    digit_folders,
    hard_model,
    run_cells,
)

import robustvit


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_every_format(command):
    name = "=1+1|<script>*a*_[b](c)_&amp;`$%#{\\x}"
    model = robustvit.load(hard_model(), size=8, channels=1).variant(name=name)
    robustvit.evaluate(model, digit_dataset(), "whitebox", only="fgsm-4", out="run")
    markdown, html, table, latex = (
        command(f"report run --format {f}")[1] for f in ("md", "html", "csv", "latex")
    )
    assert markdown == Path("run/report.md").read_text()
    for page in (Cells(MarkdownIt().enable("table").render(markdown)), Cells(html)):
        assert name in page.texts and not page.tags & {"script", "em", "a", "code"}
    assert {row["target"] for row in csv.DictReader(StringIO(table))} == {f"'{name}"}
    assert r"\&amp;\textasciigrave{}\$\%\#\{\textbackslash{}x\}" in latex


def test_names_of_files_and_classes_stay_text(command, tmp_path):
    names = [f"=HYPERLINK(1)|<b>*{digit}*[x](y)&lt;" for digit in range(10)]
    data = digit_folders(tmp_path / "<i>_d_ $x$--", range(1300, 1400), names)
    for path in list(data.glob("*/*.png")):
        path.rename(path.with_name(f"<script>é{path.name}"))
    model = robustvit.load(hard_model(), size=8, channels=1, classes=names).variant(name="a--b")
    robustvit.evaluate(
        model, data, "whitebox", only="fgsm*", eps=0.15, out="run", save_adversarial="adv"
    )
    markdown = MarkdownIt().enable("table").render(Path("run/report.md").read_text())
    for page in (Cells(markdown), Cells(Path("run/report.html").read_text())):
        assert set(names) & set(page.texts) and data.name in "".join(page.texts)
        assert not page.tags & {"script", "em", "a", "b", "i"}
    (table,) = Path("adv").glob("*/labels.csv")
    labels = {row["label"] for row in csv.DictReader(table.read_text().splitlines())}
    assert labels == {f"'{name}" for name in names}
    assert robustvit.evaluate(model, "adv", "clean").rows[0].n == 100
    assert "a-{}-b" in command("report run --format latex")[1]


@pytest.mark.plots
def test_the_html_report_stands_alone_and_shows_everything(digits_checkpoint):
    suites = ["curve", "blackbox-query"]
    summary = robustvit.evaluate(digits_checkpoint, suite=suites, only="small*,square-50", limit=60)
    page = (summary.folder / "report.html").read_text()
    assert page.index("<table") < page.index('class="plot"') < page.index("<details")
    assert page.count('class="plot"') == 4 and page.count('class="strip"') == 3
    names = ("accuracy", "queries-linf-16", "smallest-l2", "smallest-linf")
    files = {path.name: path.read_bytes() for path in (summary.folder / "plots").iterdir()}
    assert set(files) == {f"{name}.{kind}" for name in names for kind in ("pdf", "png")}
    assert files["accuracy.pdf"].startswith(b"%PDF") and b"/Type3" not in files["accuracy.pdf"]
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert all(title in page for title in ("Weakest classes", "Median queries", "Audit"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_tables_compile(command):
    name = "[a]_b&c%$#{}~^\\<|>"
    targets = [
        robustvit.load(hard_model(), size=8, channels=1).variant(name=n) for n in (name, "*plain")
    ]
    robustvit.evaluate(targets, digit_dataset(), ["whitebox", "curve"], out="run")
    tables = command("report run --format latex")[1]
    Path("t.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}{tables}\end{{document}}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], capture_output=True, text=True, input=""
    )
    assert result.returncode == 0 and "Overfull" not in result.stdout, result.stdout


def test_latex_says_which_engine_other_scripts_need(command):
    for name, needs in (("модель", True), ("模型", True), ("modèle_ε", False)):
        model = robustvit.load(hard_model()).variant(name=name)
        _, out, err = command(
            "report --format latex", run_cells("{attack: fgsm, eps: 0.1}", model).folder
        )
        assert out.startswith("% Compile with XeLaTeX") == ("XeLaTeX" in err) == needs
