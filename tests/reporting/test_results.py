import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torchattacks
from matplotlib.figure import Figure
from toys import Then, digit_dataset, hard_model, held_out_digits, run_cells

import robustvit

X, Y = held_out_digits(100)
RELEASED = Path(__file__).parents[1] / "released"


def test_the_rows_are_those_of_the_csv_and_a_folder_opens_the_same_way():
    results = robustvit.evaluate(hard_model(), (X, Y), "whitebox", only="fgsm*,pgd5-16")
    opened, stored = robustvit.open_run(results.folder), pd.read_csv(results.folder / "results.csv")
    pd.testing.assert_frame_equal(results.to_dataframe(), opened.to_dataframe())
    assert list(results.to_dataframe())[:-1] == list(stored)
    np.testing.assert_allclose(results.to_dataframe()["accuracy"], stored["accuracy"])
    assert len(results.to_dataframe(worst_cases=True)) == len(stored) + len(results.worst_cases)
    assert str(results) == str(pickle.loads(pickle.dumps(results)))
    assert str(results) == repr(opened) and f"{results.rows[1].accuracy:.1f} (" in str(results)
    assert "<table" in results._repr_html_() and "PGD-5" in results._repr_html_()


@pytest.mark.parametrize("key", ["cells", "transfer"])
def test_predictions_are_those_on_a_peers_images(key):
    model, names = hard_model(), list("abcdefghij")
    options = {"surrogates": model} if key == "transfer" else {}
    results = run_cells("{id: f, attack: fgsm, eps: 0.15}", key=key, classes=names, **options)
    clean, attacked = (
        model(x).argmax(1).numpy() for x in (X, torchattacks.FGSM(model, 0.15)(X, Y))
    )
    # A white-box attack leaves alone an image that is already wrong.
    expected = attacked if key == "transfer" else np.where(clean == Y.numpy(), attacked, clean)
    frame = results.outcomes(cell="*f")
    assert list(frame["clean_prediction"]) == list(clean) and list(frame["label"]) == Y.tolist()
    assert list(frame["prediction"]) == list(expected) != list(clean)
    assert list(frame["prediction_name"]) == [names[at] for at in expected]


def test_every_kind_of_attack_predicts_a_wrong_class_exactly_where_it_succeeds(few_queries):
    cells = [
        "bim, steps: [1, 9], eps: 0.15",
        "fast, eps: [0.1, 0.15]",
        "square, queries: 50, eps: 0.2",
        "cw, steps: 9",
        "smallest, steps: 9",
        "pgd-t, eps: 0.2",
        "fab-t, steps: 3, eps: 0.15",
    ]
    frame = run_cells(
        ", ".join(f"{{attack: {c}}}" for c in cells), data=digit_dataset(30)
    ).outcomes()
    assert list(frame["robust"]) == list(frame["prediction"] == frame["label"])
    assert 0.2 < frame["robust"].mean() < 0.8


def test_the_bars_are_the_figures_and_no_pyplot_window_is_opened():
    targets = [hard_model(), Then(hard_model(), before=lambda x: x**3)]
    results = robustvit.evaluate(targets, (X, Y), "whitebox", only="fgsm*")
    figures = results.plots()
    assert list(figures) == ["accuracy", "budgets-white-box-linf"]
    assert all(isinstance(f, Figure) and f.canvas.manager is None for f in figures.values())
    first_bars = [bars[0].get_width() for bars in figures["accuracy"].axes[0].containers]
    assert first_bars == pytest.approx(
        [results[n, "clean"].accuracy for n in ("Sequential", "Then")]
    )
    line = figures["budgets-white-box-linf"].axes[0].lines[1]
    assert list(line.get_xdata()) == pytest.approx([0, 4, 8, 16])
    assert line.get_ydata()[-1] == pytest.approx(
        results["Then", "worst/white-box-linf-16"].accuracy
    )


@pytest.mark.plots
def test_an_unfinished_run_keeps_no_older_plot(monkeypatch):
    run_cells("{attack: fgsm, eps: 0.1}", out="run")
    Path("run/plots/mine.pdf").touch()
    monkeypatch.setattr("robustvit.evaluation.execute.evaluator.Evaluator.run", lambda *a: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cells("{attack: fgsm, eps: 0.2}", out="run")
    assert [path.name for path in Path("run/plots").iterdir()] == ["mine.pdf"]
    assert "unfinished" in Path("run/paper_table.tex").read_text()
    assert (
        robustvit.open_run("run").plots()
        and robustvit.open_run("run").outcomes(cell="fgsm-51").empty
    )


@pytest.mark.parametrize("release", ["c861f6c", "98b8e3e"])
def test_a_released_folder_gives_everything_but_the_predictions(release):
    results = robustvit.open_run(RELEASED / release / "run")
    frame = results.outcomes()
    counts = frame.groupby(["target", "cell"])["robust"].sum()
    assert all(counts[row.target, row.cell] == row.correct for row in results.rows)
    assert frame["prediction"].isna().all() and frame["label_name"].notna().all()
    assert r"\toprule" in results.table() and "accuracy" in results.plots()


def test_joined_folders_keep_their_targets_apart():
    for out, power in (("a", 1), ("b", 3)):
        run_cells(
            "{attack: fgsm, eps: 0.1}", Then(hard_model(), before=lambda x, p=power: x**p), out=out
        )
    frame = robustvit.open_run("a", "b", "a").outcomes(cell="clean")
    assert frame.groupby("target").size().to_dict() == {"Then": 100, "b/Then": 100}
    with pytest.raises(robustvit.RobustvitError, match="is not a run folder"):
        robustvit.open_run("c")
