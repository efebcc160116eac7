from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from toys import repeatable, suite_attacks

import robustvit
from robustvit import RobustvitError
from robustvit.config.options import EvaluationOptions
from robustvit.config.parsing import parse
from robustvit.config.recipe import read_recipe
from robustvit.evaluation.plan.cells import read_suites


def spellings(number):
    """The ways to type a budget of `number` 255ths."""
    value = number / 255
    return [f"{number}/255", f"'{number} / 255'", repr(value), f"{value:.17e}", f"{number}.0/255"]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.floats()
    | st.sampled_from(["8/255", "1/0", "", "x", "{eps}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["eps", 1]), inner),
    max_leaves=3,
)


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
    found = sorted((attack.eps, attack.steps) for attack in suite_attacks(["s.yaml"]).values())
    assert found == sorted((number / 255, count) for number in budgets for count in steps)


@repeatable(200)
@given(
    attack=st.sampled_from(["pgd", "square", "fast"]),
    values=st.dictionaries(st.sampled_from(["eps", "steps", "id", "score", 7]), VALUES, max_size=2),
)
def test_any_cell_is_either_sound_or_refused_with_its_place(attack, values):
    cell = {"attack": attack, "eps": 0.1} | values
    Path("s.yaml").write_text(yaml.safe_dump({"cells": [cell]}, sort_keys=False))
    try:
        found = suite_attacks(["s.yaml"])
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


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"limt": 3}, "unknown key limt; did you mean limit"),
        ({"limit": True}, "limit: True is not a number"),
        ({"batch_size": 2.5}, "batch_size: 2.5 is not a whole number"),
        ({"precision": "fp61"}, "precision: 'fp61' is unknown; did you mean fp16"),
        ({"label_base": 2}, "label_base: 2 is unknown; choose from 0, 1"),
        ({"cache": "maybe"}, "cache: expected true or false"),
    ],
)
def test_a_bad_keyword_is_named_before_anything_loads(keywords, cause):
    with pytest.raises(RobustvitError, match=cause):
        robustvit.evaluate("no-such-model", "no-such-data", **keywords)


def test_keywords_may_be_arrays_and_yaml_may_say_no():
    options = parse(EvaluationOptions, {"limit": np.int64(3), "mean": torch.tensor([0.5, 0.25, 0])})
    assert (options.images.limit, options.model.mean) == (3, (0.5, 0.25, 0))
    Path("r.yaml").write_text("base: finetune\nflip: No")
    assert read_recipe("r.yaml").augmentation.flip is False
    Path("s.yaml").write_text("cells: [{attack: 'torchattacks:PGD', eps: 0.1, random_start: no}]")
    assert '"random_start": false' in suite_attacks(["s.yaml"])["pgd-0.1"].options
