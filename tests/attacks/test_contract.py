"""What every registered attack must do. A new attack, or a new norm, is tested without a list."""

import json
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import (
    CPU,
    Then,
    audit_rows,
    digit_dataset,
    first_state,
    hard_model,
    held_out_digits,
    linear_problem,
    run_attack,
    run_cells,
    seeded,
)
from traces import TRACED, recorded, short_attacks, trace

import robustvit
from robustvit.attacks.base import ATTACKS, Stepper, WholeBatch
from robustvit.attacks.bim import BIM
from robustvit.attacks.factory import make_attack
from robustvit.attacks.phases import Phased
from robustvit.attacks.randomness import key_of
from robustvit.backends.base import Backend
from robustvit.backends.cuda import Cuda
from robustvit.config.preprocessing import Preprocessing
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.schedule.clean_batch import clean_pass
from robustvit.evaluation.schedule.scheduler import Scheduler
from robustvit.evaluation.schedule.search import search
from robustvit.evaluation.verify.faults import OUT_OF_BOUNDS
from robustvit.models.classifier import Classifier
from robustvit.threats.base import THREATS

X, Y = held_out_digits(17)


def budget(norm):
    """About as hard on 8×8 digits in every norm."""
    return 0.15 if norm == "linf" else 0.09 * THREATS[norm]().diameter(64)


ALL = short_attacks(budget)


def each_attack(condition=lambda attack: True):
    chosen = {name: attack for name, attack in ALL.items() if condition(attack)}
    return pytest.mark.parametrize("attack", chosen.values(), ids=list(chosen))


def steppers(attack):
    if isinstance(attack, Phased):
        return [phase.stepper for phase in attack.phases(10)]
    return [stage for stage in attack.stages(10) if isinstance(stage, Stepper)]


def is_ours_throughout(attack):
    """An attack that takes a whole batch may draw for the whole batch."""
    return not any(isinstance(stage, WholeBatch) for stage in attack.stages(10))


def prepared(model, backend=None):
    found = PreparedModel(Classifier(model, Preprocessing((8, 8), 1)), CPU)
    found.passes.use(backend or Backend)
    return found


def points_tried(attack, share_gradient=False):
    """Every point of a stepper that runs to its end on four images."""
    model, keys = prepared(hard_model()), torch.arange(4) * 7919
    batch = clean_pass(model, X[:4], Y[:4], keys, share_gradient)
    scheduler = Scheduler(attack, model, reduced=False, to_the_end=True)
    states = [scheduler.transitions.admit(batch, batch.chosen, check_all=False)]
    while not states[-1]["finished"].all():
        states.append(scheduler.advance(states[-1], attack.uses_gradient))
    return torch.stack([state["x"] for state in states])


@each_attack()
def test_it_keeps_to_its_budget_and_the_pixel_range(attack):
    for shape, classes, share, transfer in [
        ((3, 7, 5), 6, 1, False),
        ((1, 6, 6), 2, 1e-3, False),
        ((3, 5, 6), 3, 4, True),
        ((1, 5, 5), 4, 0, True),
    ]:
        model, x, _ = linear_problem(4, classes, shape)
        x[0], x[1] = 0, 1
        tried = replace(attack, eps=share * attack.budget) if attack.budget else attack
        # The official AutoAttack cannot be shortened, so it gets the cases that end quickly.
        if attack.iterations is None and share < 1:
            continue
        transfer |= attack.only_transfers
        result = run_attack(tried, model, x, model(x).argmax(1), transfer=transfer, batch_size=3)
        assert not (result.fault == OUT_OF_BOUNDS).any()
        assert 0 <= result.image.min() <= result.image.max() <= 1
        if attack.budget:
            distance = (result.image - x).double().flatten(1).norm(attack.threat.order, dim=1)
            assert distance.max() <= tried.budget * 1.001 + 1e-5 * bool(share)


@each_attack(lambda attack: attack.budget and not attack.only_transfers)
def test_it_fools_a_linear_model_at_a_large_budget(attack):
    model, x, y = linear_problem(12, shape=(1, 8, 8))
    assert run_attack(replace(attack, eps=3 * attack.budget), model, x, y).fooled.any()


@each_attack(is_ours_throughout)
def test_no_outcome_depends_on_the_batch(attack):
    run = partial(run_attack, attack, hard_model(), X, Y, transfer=attack.only_transfers)
    together, apart = run(batch_size=17), run(batch_size=3)
    assert torch.equal(together.fooled, apart.fooled) and torch.equal(together.step, apart.step)
    torch.testing.assert_close(together.image, apart.image, atol=1e-4, rtol=0)


@each_attack(steppers)
def test_a_step_compiles_whole_and_never_reads_a_value_on_the_host(attack):
    stepper, model = steppers(attack)[-1], prepared(deepcopy(hard_model()), Cuda)
    model.passes.precision = "bf16"
    batch = clean_pass(model, X[:4], None, torch.arange(4), gradient=False)
    scheduler = Scheduler(stepper, model, reduced=True, to_the_end=stepper.only_transfers)
    plain, gradient = scheduler.transitions, torch.randn(4, 1, 8, 8, generator=seeded(1))
    state = plain.admit(batch, batch.chosen, check_all=False)

    def step(transitions):
        loss = stepper.loss(batch.logits, state)
        return transitions.move(transitions.observe(state, batch.logits, loss), loss, gradient)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(plain.for_compiling(CPU)), step(plain))

    # Tensors on the meta device have no values, so reading one raises. It has no autocast either.
    model.classifier.to("meta")
    scheduler.chosen = model.passes.reference
    state = {key: value.to("meta") for key, value in state.items()}
    after = scheduler.advance(state, stepper.uses_gradient)
    assert {k: (v.shape, v.dtype) for k, v in after.items()} == {
        k: (v.shape, v.dtype) for k, v in state.items()
    }


@each_attack(lambda attack: attack.starts_clean)
def test_starts_clean_means_that_the_shared_gradient_gives_its_first_step(attack):
    own, shared = points_tried(attack), points_tried(attack, share_gradient=True)
    assert torch.equal(own[0], X[:4])
    torch.testing.assert_close(own[1], shared[0])


@each_attack(lambda attack: attack.shares_prefix)
def test_shares_prefix_means_that_a_longer_run_begins_alike(attack):
    short, long = points_tried(attack), points_tried(replace(attack, steps=9))
    count = attack.total_steps + 1
    assert torch.equal(short[:count], long[:count])


@each_attack(lambda attack: attack.fixed_steps)
def test_fixed_steps_are_no_longer_than_it_says(attack):
    size, count = attack.fixed_steps
    lengths = points_tried(attack).diff(dim=0).flatten(2).norm(attack.threat.order, dim=2)
    assert lengths.max() <= size * 1.001 and (lengths > 0).sum(0).max() <= count


@each_attack(is_ours_throughout)
def test_uses_gradient_says_whether_it_takes_one(attack):
    model = prepared(hard_model())
    list(search(attack, clean_pass(model, X, Y, torch.arange(17), False), attack.only_transfers))
    assert (model.backward_passes > 0) == attack.uses_gradient
    for stepper in steppers(attack):
        state = first_state(stepper, X, Y)
        assert stepper.only_transfers == (not torch.equal(stepper.view(1 - X, state), 1 - X))


@each_attack(lambda attack: attack.returns_last)
def test_returns_last_means_that_a_plain_loop_ends_at_the_same_image(attack):
    result = run_attack(attack, hard_model(), X, Y, transfer=True)
    assert (result.image != X).flatten(1).any(1).all()
    if isinstance(attack, Stepper) and not attack.is_targeted:
        keys = torch.arange(17) * 7919 ^ key_of(attack.stream)
        torch.testing.assert_close(
            attack(hard_model(), X, Y, keys), result.image, atol=1e-4, rtol=0
        )


@each_attack(lambda attack: attack.is_targeted)
def test_a_targeted_attack_reaches_the_class_that_it_names(attack):
    model, x, y = linear_problem(20, shape=(1, 8, 8))
    strong = make_attack(attack.full_name, {"eps": 4 * attack.budget, "steps": 30}, "")
    reached = model(run_attack(strong, model, x, y).image).argmax(1)
    assert (reached == attack.target_class(y, torch.arange(20) * 7919, 10)).float().mean() > 0.7


@each_attack(lambda attack: attack.is_scale_invariant and attack.iterations)
def test_a_scale_invariant_attack_does_as_well_on_huge_logits(attack):
    plain = run_attack(attack, hard_model(), X, Y).fooled.sum()
    assert (
        run_attack(attack, Then(hard_model(), lambda z: 1000 * z), X, Y).fooled.sum() >= plain - 2
    )


@each_attack(lambda attack: attack.finds_smallest)
def test_finds_smallest_means_no_budget_and_a_point_at_the_boundary(attack):
    model, x, y = linear_problem(10)
    result = run_attack(make_attack(attack.full_name, {}, ""), model, x, y)
    assert attack.budget is None and result.fooled.all()
    change = (result.image - x).flatten(1)
    # In L0, less is one value fewer.
    less = (
        change.scatter(1, change.abs().argmax(1, True), 0) if attack.norm == "l0" else 0.8 * change
    )
    assert torch.equal(model(x + less.view(x.shape)).argmax(1), y)


@each_attack(lambda attack: attack.is_adaptive)
def test_an_adaptive_attack_sees_through_rounding(attack):
    cell = f"{{attack: {attack.full_name}, eps: {attack.budget}, queries: 50}}"
    rounding = Then(hard_model(), before=lambda x: (255 * x).round() / 255)
    bare, masked = (run_cells(cell, m, digit_dataset(20)).rows[1] for m in (hard_model(), rounding))
    assert masked.correct <= bare.correct + 1


def test_every_attack_gets_its_row_in_the_report_and_the_audit():
    cells = {"cells": [], "transfer": []}
    for name, attack in ALL.items():
        if attack.iterations and not attack.damps_tokens:
            cell = {"id": name, "attack": name} | attack.parameters
            cells["transfer" if attack.only_transfers else "cells"].append(cell)
    Path("s.yaml").write_text(json.dumps(cells))
    summary = robustvit.evaluate(hard_model(), digit_dataset(8), "s.yaml", surrogates=hard_model())
    report = (summary.folder / "report.md").read_text()
    assert len(summary.rows) == 1 + len(cells["cells"] + cells["transfer"]) and summary.complete
    assert all(ALL[cell["id"]].full_title in report for cell in cells["cells"] + cells["transfer"])
    assert audit_rows(summary)["gradients"]["status"] == "pass"


@pytest.mark.parametrize("name", ATTACKS)
def test_its_docstring_links_a_paper_and_explains_each_parameter(name):
    text = ATTACKS[name].__doc__
    assert "https://" in text and all(f"{field.name}: " in text for field in fields(ATTACKS[name]))


@pytest.mark.parametrize("key", recorded())
def test_an_attack_that_changes_raises_its_version(key):
    """After a change, raise the attack's `version` and run `python tests/attacks/traces.py`."""
    name, version = key.split(", version ")
    then = np.array(recorded()[key])
    assert TRACED[name].version == int(version)
    assert np.linalg.norm(trace(TRACED[name]) - then) < 0.1 * np.linalg.norm(then)


@dataclass(frozen=True, kw_only=True)
class Liar(BIM):
    """It overshoots its budget, mixes its rows, and lets its length change its first steps."""

    shares_prefix = starts_clean = True

    def init(self, state, clean_logits):
        return {"x": state["clean"] * 0.99}

    def step(self, state, loss, gradient):
        return {"x": state["x"] + (gradient - gradient.mean(0)).sign() / self.steps}


@pytest.mark.parametrize(
    "check",
    [
        test_it_keeps_to_its_budget_and_the_pixel_range,
        test_no_outcome_depends_on_the_batch,
        test_starts_clean_means_that_the_shared_gradient_gives_its_first_step,
        test_shares_prefix_means_that_a_longer_run_begins_alike,
        test_fixed_steps_are_no_longer_than_it_says,
    ],
)
def test_these_checks_catch_an_attack_that_breaks_them(check):
    with pytest.raises(AssertionError):
        check(Liar(eps=0.15, steps=4))
