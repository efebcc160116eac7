"""Suite files in, reports out, and the command line around them."""

import csv
import subprocess
import sys
from html.parser import HTMLParser
from io import StringIO
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from toys import Then, digit_dataset, digit_folders, hard_model, repeatable

import robustvit
from robustvit import RobustvitError
from robustvit.evaluation.plan.cells import read_suites

PAPER = ["whitebox", "blackbox-query", "blackbox-transfer"]


def cells(names, **options):
    suite = read_suites(names, **options)
    return {cell.id: cell.attack for cell in suite.cells(suite.settings.surrogates)}


def test_the_paper_suites_have_every_cell_of_tables_4_and_5():
    expected = {f"{a}-{eps}" for a in ("fgsm", "pgd5", "pgd7") for eps in (4, 8, 16)}
    expected |= {"cw-10", "cw-20", *(f"square-{n}" for n in (50, 100, 200, 500))}
    attacks = ("fgsm", "bim", "pgd", "mi", "autoattack")
    expected |= {f"{model}/{a}" for model in ("vit-small", "resnet152") for a in attacks}
    ours, replica = cells(PAPER), cells(["paper-replica"])
    assert set(ours) == set(replica) == expected
    changes = {
        (attack.name, key, value)
        for cell, attack in replica.items()
        for key, value in vars(attack).items()
        if value != getattr(ours[cell], key)
    }
    assert changes == {
        ("pgd", "step_size", 2 / 225),
        ("mi", "momentum", 0.1),
        ("square", "score", "cross-entropy"),
    }


def test_budgets_are_labelled_apart_and_a_bare_8_is_refused():
    found = cells(["autoattack"], eps=["8/255", "0.031", "1e-3"])
    assert {cell: attack.eps for cell, attack in found.items()} == {
        "autoattack-8": 8 / 255,
        "autoattack-0.031": 0.031,
        "autoattack-0.001": 0.001,
    }
    with pytest.raises(RobustvitError, match="write 8 as 8/255"):
        cells(["autoattack"], eps=["8"])


def test_a_budget_past_the_suites_own_stretches_the_step():
    found = cells(["whitebox"], eps=["2/255", "64/255"])
    steps = [255 * found[cell].step_size for cell in ("pgd7-2", "pgd7-64")]
    assert steps == pytest.approx([2, 2.5 * 64 / 7])  # in proportion, 7 steps would reach 56
    Path("s.yaml").write_text("cells: [{attack: bim, eps: 8/255, steps: 20, step_size: 1/255}]")
    assert 255 * cells(["s.yaml"], eps=["32/255"])["bim-32"].step_size == pytest.approx(4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cells: [{attack: pgd, eps: 8}]", "entry 1: eps: .* write 8 as 8/255"),
        ("cells: [{attack: pgd, eps: 0.1, stpes: 3}]", "did you mean steps"),
        ("cells: [{attack: pdg, eps: 0.1}]", "did you mean pgd"),
        ("cell: []", "did you mean cells"),
        ("cells: [{attack: pgd}]", "eps is missing"),
        ("cells: [{attack: pgd, eps: 0.1, steps: 0}]", "steps must be 1 or more"),
        ("cells: [{attack: pgd, eps: .nan}]", "not a number"),
        ("cells: [{attack: pgd, eps: 0.1, eps: 0.2}]", "line 1: the key eps is repeated"),
        ("cells: [{id: a, attack: fgsm, eps: 0.1}, {id: a, attack: cw}]", "already called a"),
        ("cells: " + "[" * 5000, "nested deeper"),
        ("#" * 300_000, "limit of 256 KiB"),
        ("cells: !!python/object/apply:os.getcwd []", "constructor"),
        ("cells:\n\t- attack: cw", "line 2: indent with spaces"),
        ("cells: [{attack: cw, steps: 1:30}]", "not a number"),
        ("cells: [{attack: square, eps: 0.1, score: margn}]", "did you mean margin"),
        ("cells: &a [*a]", "nested deeper"),
        ("preprocessing: {crop_pct: 87.5}", "a fraction"),
        ("# nothing yet", "is empty"),
    ],
    ids=range(18),
)
def test_a_mistake_in_a_suite_is_named_with_its_place(text, cause):
    Path("s.yaml").write_text(text)
    with pytest.raises(RobustvitError, match=rf"s\.yaml.*{cause}"):
        read_suites(["s.yaml"])


def spellings(number):
    """The ways to type a budget of `number` 255ths."""
    value = number / 255
    return [f"{number}/255", f"'{number} / 255'", repr(value), f"{value:.17e}", f"{number}.0/255"]


@repeatable(60)
@given(
    budgets=st.lists(st.integers(1, 254), min_size=1, max_size=3, unique=True),
    steps=st.lists(st.integers(1, 200), min_size=1, max_size=3, unique=True),
    ending=st.sampled_from(["\n", "\r\n", "  \r\n\r\n", " # why\n"]),
    mark=st.sampled_from(["", "\ufeff", "---\n"]),
    data=st.data(),
)
def test_a_suite_means_the_same_however_it_is_typed(budgets, steps, ending, mark, data):
    typed = [data.draw(st.sampled_from(spellings(number))) for number in budgets]
    counts = [data.draw(st.sampled_from(["{}", "{:04d}", "{}.0", "'{}'"])).format(n) for n in steps]
    lines = ["attack: PGD", f"eps: [{', '.join(typed)}]", f"steps: [{', '.join(counts)}]"]
    first, *rest = data.draw(st.permutations(lines))
    text = mark + ending.join(["cells:", f"  - {first}", *(f"    {line}" for line in rest)])
    Path("s.yaml").write_text(text, newline="")
    found = sorted((attack.eps, attack.steps) for attack in cells(["s.yaml"]).values())
    assert found == sorted((number / 255, count) for number in budgets for count in steps)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.floats()
    | st.sampled_from(["8/255", "1/0", "", "x", "{eps}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["eps", 1]), inner),
    max_leaves=3,
)


@repeatable(200)
@given(
    attack=st.sampled_from(["pgd", "square", "fast"]),
    values=st.dictionaries(st.sampled_from(["eps", "steps", "id", "score", 7]), VALUES, max_size=2),
)
def test_any_cell_is_either_sound_or_refused_with_its_place(attack, values):
    cell = {"attack": attack, "eps": 0.1} | values
    Path("s.yaml").write_text(yaml.safe_dump({"cells": [cell]}, sort_keys=False))
    try:
        found = cells(["s.yaml"])
    except RobustvitError as error:
        assert str(error).startswith("s.yaml: cells, entry 1")
    else:
        assert found and all(0 <= a.eps < 1 and a.iterations >= 1 for a in found.values())


def test_a_slip_anywhere_is_found_before_any_model_loads(no_downloads):
    Path("s.yaml").write_text("surrogates: [resnet15]\ntransfer: [{attack: mi, eps: 1e-3}]")
    for models, suite, cause in [
        ("deit-tiny", "s.yaml", "surrogates: resnet15 .* did you mean resnet152"),
        (["deit-tiny", "deit-smal"], "clean", "did you mean deit-small"),
        (["deit-tiny", "timm:resnet18.nonesuch"], "clean", "timm has no weights"),
    ]:
        with pytest.raises(RobustvitError, match=cause):
            robustvit.evaluate(models, "digits", suite)
    Path("r.yaml").write_text("base: finetune\ncrop_pct: 87.5")
    with pytest.raises(RobustvitError, match=r"r\.yaml: crop_pct is a fraction"):
        robustvit.train(recipe="r.yaml")
    assert not no_downloads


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


def test_targets_stand_side_by_side_with_their_difference(command):
    targets = [hard_model(), Then(hard_model(), before=lambda x: x**3)]
    summary = robustvit.evaluate(
        targets, digit_dataset(50), "whitebox", only="fgsm*", eps=0.1, out="run"
    )
    first, second = (summary[name, "fgsm-0.1"].accuracy for name in ("Sequential", "Then"))
    assert first != second
    assert f"| FGSM | difference | {second - first:+.1f} (" in command("report run")[1]
    header = Path("run/results.csv").read_text().splitlines()[0]
    assert header.startswith(
        "target,cell,attack,surrogate,norm,eps,steps,n,correct,accuracy,ci_low,ci_high"
    )


def test_reports_join_runs_on_the_same_images_only(command):
    for out, model, n in (
        ("a", hard_model(), 40),
        ("b", Then(hard_model()), 40),
        ("c", hard_model(), 41),
    ):
        robustvit.evaluate(model, digit_dataset(n), "clean", out=out)
    assert "| Cell | Sequential | Then | difference |" in command("report a b")[1]
    assert "other images" in command("report a c")[2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("attack --suite whitbox --target deit-tiny", "did you mean whitebox"),
        ("attack --suite whitebox --target deit-smal", "did you mean deit-small"),
        ("attack --suite whitebox --target gone.pt", "gone.pt: no such file"),
        ("attack --suite whitebox --target junk.pt", "junk.pt is damaged"),
        ("attack --suite whitebox --target timm:nonesuch", "timm has no model"),
        ("attack --suite whitebox --target nowhere:make", "No module named"),
        ("attack --suite whitebox --target CKPT --data gone", "no such file or folder"),
        ("attack --suite whitebox --target CKPT --data .", "holds no images"),
        ("attack --suite whitebox --target CKPT --only pdg*", "matches none"),
        ("attack --suite whitebox --target CKPT --limit 0", "--limit"),
        ("attack --suite whitebox --target CKPT --crop-pct 87.5", "a fraction"),
        ("attack --suite whitebox --target CKPT --device cuda:99", "not available"),
        ("attack --suite whitebox --target CKPT --out junk.pt", "is a file"),
        ("attack --suite whitebox --target CKPT --target CKPT", "given twice"),
        ("attack --suite whitebox --suite paper-replica --target CKPT", "run them apart"),
        ("attack --suite fast", "--target"),
        ("report .", "not a run folder"),
        ("train --out junk.pt", "choose another --out"),
        ("train --jigsaw --mask-ratio 1", "below 1"),
        ("train --eta 1", "no effect without --jigsaw"),
        ("train --recipe digits --mask-ratio 0.2", "no effect without --jigsaw"),
        ("train --init CKPT --arch resnet18", "leave out --arch"),
        ("train --init CKPT --set input_size=9", "multiple of the patch size"),
        ("train --epochs 1 --set epochs=2", "both as an option"),
        ("train --arch jigsaw-deit-small --set pretrained=true", "downloaded by hand"),
        ("attack --suite clean --target CKPT --mean 0.9", "--mean would have no effect"),
        ("eval --target CKPT --label-column x", "carries its own labels"),
        ("train --set learning_rat=1", "did you mean learning_rate"),
        ("train --adversarial 4", "4/255"),
        ("train --jigsaw --arch resnet18", "needs a plain ViT or a Swin"),
        ("train --recipe co-teaching", "--init twice"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_the_cause(command, digits_checkpoint, line, cause):
    Path("junk.pt").write_text("not a checkpoint")
    status, _, err = command(line.replace("CKPT", str(digits_checkpoint)))
    assert status != 0
    assert err.splitlines()[-1].startswith("Error: ") and cause in err.splitlines()[-1]
    assert Path("junk.pt").read_text() == "not a checkpoint"


def test_help_and_list_load_no_heavy_library():
    program = (
        "import sys; from robustvit.cli import main; main(['attack', '--help']); main(['list']);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert all(
        name in output.stdout for name in ("--surrogate", "paper-replica", "resnet152", "finetune")
    )
