import csv
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import torch
from toys import DIGIT_SHAPE, Then, digit_dataset, hard_model, run_cells

import robustvit

FGSM = "{attack: fgsm, eps: [8/255, 32/255]}"


def named(**powers):
    models = {n: Then(hard_model(), before=lambda x, p=p: x**p) for n, p in powers.items()}
    return [robustvit.load(m, **DIGIT_SHAPE).variant(name=name) for name, m in models.items()]


def rows_of(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_models_are_rows_attacks_have_their_usual_names_and_the_best_is_bold():
    cells = "{attack: pgd, eps: 8/255, steps: 7}, {attack: pgd-l2, eps: 0.5}, "
    cells += "{attack: square, eps: 16/255, queries: [20, 40]}"
    results = run_cells(cells, named(weak=4, strong=1))
    header, _, weak, strong = rows_of(results.table("md"))
    assert header[:5] == [
        "Model",
        "Clean",
        "PGD-7 (ε = 8/255)",
        "PGD-10 (L2, ε = 0.5)",
        "Square-20 (Query, ε = 16/255)",
    ]
    assert weak[:3] == ["weak", *(f"{results['weak', c].accuracy:.1f}" for c in ("clean", "pgd-8"))]
    assert strong[2] == f"**{results['strong', 'pgd-8'].accuracy:.1f}**"


def test_the_command_chooses_columns_and_models_in_every_format(command):
    results = run_cells(FGSM, named(a=1, b=3, c=4), out="run")
    line = "table run --columns fgsm-32,Clean --model c=Ours --model a --intervals --format"
    _, _, ours, other = rows_of(command(f"{line} md")[1])
    row = results["c", "fgsm-32"]
    assert ours[:2] == ["Ours", f"{row.accuracy:.1f} ({row.ci_low:.1f}–{row.ci_high:.1f})"]
    assert other[0] == "a" and len(other) == 3
    first = next(csv.DictReader(command(f"{line} csv")[1].splitlines()))
    assert float(first["FGSM (ε = 32/255), low"]) == pytest.approx(row.ci_low, abs=0.01)
    latex = command(f"{line} latex --label tab:mine --caption", "5% & more")[1]
    assert r"\label{tab:mine}" in latex and r"\caption{5\% \& more}" in latex
    assert results.table() == Path("run/paper_table.tex").read_text()
    for bad, message in (
        ("--columns pgd", "matches none of"),
        ("--model d", "no model d"),
        ("--label a}b", "may have only"),
    ):
        status, _, error = command(f"table run {bad}")
        assert status == 1 and message in error


def test_a_flagged_figure_has_a_footnote_in_every_format_and_is_never_bold(few_queries):
    masked = robustvit.load(Then(hard_model(), before=lambda x: (8 * x).round() / 8), **DIGIT_SHAPE)
    results = run_cells(
        "{id: p, attack: bim, eps: 0.2}",
        [*named(plain=1), masked.variant(name="masked")],
        digit_dataset(30),
    )
    assert results["masked", "p"].accuracy >= results["plain", "p"].accuracy
    markdown, latex, table = (results.table(kind, columns="p") for kind in ("md", "latex", "csv"))
    assert "<sup>a" in rows_of(markdown)[3][1] and "**" not in markdown
    assert re.search(r"masked & [\d.]+\$\^\\mathrm\{a", latex)
    assert all(
        "its gradient misleads attacks" in text for text in (markdown, latex, table, str(results))
    )


def test_a_group_is_one_row_with_its_mean_and_deviation():
    run_cells(FGSM, named(a1=1, a2=1.5, a3=2, b1=4, b2=5), out="run")
    results = robustvit.open_run("run", groups=["a=a*", "b=b*"])
    values = [results[name, "fgsm-32"].accuracy for name in ("a1", "a2", "a3")]
    _, _, first, second = rows_of(results.table("md", columns="fgsm-32"))
    assert first == ["a", f"**{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}**"]
    assert second[0] == "b"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(("page", "option"), [("two-column", "[twocolumn]"), ("one-column", "")])
def test_the_latex_fits_its_page_at_normal_size(page, option):
    names = ["[a]_b&c%$#{}~^\\<|>", "runs/a_long_experiment/" * 4, "WWW-MMM", "*d"]
    targets = named(**dict(zip(names, (1, 2, 3, 4), strict=True)))
    results = robustvit.evaluate(targets, digit_dataset(20), ["whitebox", "curve"])
    tables = [
        results.table(page=page, label="a"),
        results.table(page=page, label="b", intervals=True),
        results.table(page=page, label="c", columns="clean,FGSM", models=names[2:]),
        results.table(page=page, label="d", columns="clean,fgsm-8,pgd7-8", models=names[2:]),
    ]
    Path("t.tex").write_text(
        rf"\documentclass{option}{{article}}\usepackage{{booktabs}}\begin{{document}}{''.join(tables)}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], capture_output=True, text=True, input=""
    )
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout
    assert "resizebox" not in tables[0] and "table*" not in tables[3]


def test_the_terminal_fits_80_columns_with_four_targets_and_ends_in_a_few_plain_lines(command):
    names = {"a_long_name_for_a_model.pt": 1, "hf:microsoft/resnet-50": 2, "模型" * 9: 3, "d": 4}
    torch.manual_seed(0)
    results = robustvit.evaluate(named(**names), digit_dataset(100), ["whitebox", "curve"])
    text = str(results)
    assert (
        max(
            len(line.encode("gbk", "replace"))
            for line in text.replace("─", "-").replace("–", "-").splitlines()
        )
        <= 80
    )
    assert text.count("───\n") == 1
    (line,) = (line for line in text.splitlines() if line.startswith("fgsm-8 "))
    assert re.findall(r"\d+\.\d", line) == [
        f"{results[name, 'fgsm-8'].accuracy:.1f}" for name in names
    ]
    verdict = text.rpartition("\n\n")[2]
    assert len(re.findall(r"(?m)^\S", verdict)) == 4 and not re.search(
        r"fgsm-|pgd\d|worst/", verdict
    )
