"""Compilation and reduced precision: all of the GPU path that a CPU can run, and the rest."""

import pytest
import timm
import torch
from scipy.stats import binomtest
from toys import (
    CPU,
    Then,
    digit_dataset,
    hard_model,
    held_out_digits,
    outcome_rows,
    run_attack,
    seeded,
    verdicts,
)

import robustvit
from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TowardRival
from robustvit.attacks.bim import BIM
from robustvit.attacks.cw import CW
from robustvit.attacks.diverse import BSR
from robustvit.attacks.fgsm import FGSM
from robustvit.attacks.l2 import APGDL2
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.smallest import Smallest
from robustvit.attacks.square import Square
from robustvit.attacks.targeted import TargetedMI
from robustvit.data.preprocessing import Preprocessing
from robustvit.engine.precision import choose_precision, inflates
from robustvit.engine.rows import clean_pass
from robustvit.engine.runner import Runner
from robustvit.engine.scheduler import Scheduler
from robustvit.models.classifier import Classifier

STEPPERS = [
    *(kind(eps=0.1) for kind in (FGSM, BIM, PGD, MI, APGD, Square)),
    TowardRival(eps=0.1, rank=2),
    CW(),
    APGDL2(eps=0.5),
    Smallest(),
    TargetedMI(eps=0.1),
    BSR(eps=0.1),
]
LONG_PGD = "cells: [{id: pgd, attack: pgd, eps: 0.15, step_size: 0.03}]"


@pytest.fixture
def vit_runner():
    torch.compiler.reset()
    network = timm.create_model("deit_tiny_patch16_224", img_size=32, depth=2, num_classes=10)
    return Runner(Classifier(network.eval().requires_grad_(False), Preprocessing((32, 32))), CPU, 4)


def admitted(attack, runner, to_the_end=False):
    x = torch.rand(4, 3, 32, 32, generator=seeded(0))
    rows = clean_pass(runner, x, runner.verdicts(x).argmax(1), torch.arange(4), gradient=False)
    scheduler = Scheduler(attack, runner, "fp32", to_the_end)
    return scheduler, scheduler.admit(rows, rows.chosen), rows.logits


@pytest.mark.parametrize("attack", STEPPERS, ids=lambda attack: attack.stream)
def test_a_step_compiles_with_no_graph_break(vit_runner, attack):
    scheduler, state, logits = admitted(attack, vit_runner, to_the_end=True)
    gradient = torch.randn(4, 3, 32, 32, generator=seeded(1))

    def step(state, logits, gradient):
        return scheduler.move(scheduler.judge(state, logits), attack.loss(logits, state), gradient)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(state, logits, gradient), step(state, logits, gradient))


@pytest.mark.parametrize("attack", STEPPERS, ids=lambda attack: attack.stream)
def test_a_step_never_reads_a_value_on_the_host(vit_runner, attack):
    """Tensors on the meta device have no values, so any sync would raise."""
    scheduler, state, _ = admitted(attack, vit_runner)
    vit_runner.model.to("meta")
    vit_runner.device = torch.device("meta")
    state = {key: value.to("meta") for key, value in state.items()}
    after = scheduler.advance(state, attack.uses_gradient)
    assert {k: (v.shape, v.dtype) for k, v in after.items()} == {
        k: (v.shape, v.dtype) for k, v in state.items()
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_model_pass_compiles_with_no_graph_break_and_keeps_its_head_in_fp32(
    vit_runner, precision
):
    x = torch.rand(4, 3, 32, 32, generator=seeded(0), requires_grad=True)
    compiled = torch.compile(vit_runner.logits, fullgraph=True, backend="aot_eager")
    ours, eager = compiled(x, precision), vit_runner.logits(x, precision)
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x)[0] for z in (ours, eager)))
    assert not torch.equal(eager, eager.bfloat16().float())


def test_a_compiled_run_uses_three_shapes_and_changes_no_outcome(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text(LONG_PGD)
    sizes, real_compile = set(), torch.compile

    def backend(graph, inputs):
        sizes.update(len(t) for t in inputs if isinstance(t, torch.Tensor) and t.ndim == 4)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, **kw: real_compile(f, dynamic=False, backend=backend)
    )
    options = {"batch_size": 32, "device": "cpu"}
    runs = [
        robustvit.evaluate(hard_model(), digit_dataset(150), "s.yaml", compile=c, **options)
        for c in (True, False)
    ]
    assert 32 in sizes and len(sizes) > 1 and sizes <= {2, 8, 32}
    assert verdicts(runs[0].folder) == verdicts(runs[1].folder)


def test_a_compiler_that_fails_costs_only_speed(monkeypatch, caplog):
    def broken(*arguments):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    runs = [robustvit.evaluate(hard_model(), digit_dataset(), compile=c) for c in (True, False)]
    assert verdicts(runs[0].folder) == verdicts(runs[1].folder)
    assert "going on without it" in caplog.text


def in_reduced_precision(change):
    """A model that is `hard_model` in fp32, and something else under autocast."""
    return Then(hard_model(), before=lambda x: change(x) if torch.is_autocast_enabled("cpu") else x)


@pytest.mark.parametrize(
    "change", [lambda x: 1 - x, lambda x: x * torch.inf], ids=["false", "overflow"]
)
def test_what_fp32_disputes_is_attacked_again_in_fp32(change):
    x, y = held_out_digits(60)
    attack = PGD(eps=0.15, step_size=0.03)
    found = run_attack(attack, in_reduced_precision(change), x, y, precision="bf16")
    exact = run_attack(attack, hard_model(), x, y)
    assert 10 < exact.fooled.sum() < 50
    assert torch.equal(found.fooled, exact.fooled) and not found.fault.any()


def test_reduced_precision_that_misses_successes_gives_way_to_fp32(tmp_path, caplog):
    (tmp_path / "s.yaml").write_text(LONG_PGD)
    misleading = in_reduced_precision(lambda x: 2 * x.detach() - x)  # the gradient points backwards
    options = {"device": "cpu", "batch_size": 4}  # so that the trial spans several chunks
    guarded = robustvit.evaluate(
        misleading, digit_dataset(300), "s.yaml", precision="bf16", **options
    )
    exact = robustvit.evaluate(
        misleading, digit_dataset(300), "s.yaml", precision="fp32", **options
    )
    assert verdicts(guarded.folder) == verdicts(exact.folder)
    assert "going on in fp32" in caplog.text
    # The finding binds a later run in the same folder, whose own trial might be too short.
    for shard in (guarded.folder / "outcomes").glob("*"):
        shard.unlink()
    caplog.clear()
    robustvit.evaluate(
        misleading, digit_dataset(300), "s.yaml", precision="bf16", out=guarded.folder, **options
    )
    assert {row["precision"] for row in outcome_rows(guarded.folder)} == {None, "fp32"}
    assert "going on in fp32" not in caplog.text


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sound_reduced_precision_is_used_and_agrees_with_fp32(tmp_path, precision):
    (tmp_path / "s.yaml").write_text(LONG_PGD)
    reduced, exact = (
        robustvit.evaluate(hard_model(), digit_dataset(300), "s.yaml", precision=p, device="cpu")
        for p in (precision, "fp32")
    )
    assert sum(row["precision"] == precision for row in outcome_rows(reduced.folder)) == 300 - 64
    assert abs(reduced.rows[1].correct - exact.rows[1].correct) <= 3


def test_the_guards_test_is_the_exact_sign_test():
    for missed in range(1, 15):
        for extra in range(15):
            expected = binomtest(missed, missed + extra, alternative="greater").pvalue < 0.1
            assert inflates(missed, extra) == expected


def test_only_long_gpu_runs_choose_reduced_precision():
    gpu = torch.device("cuda")
    chosen = [choose_precision("auto", *run) for run in [(gpu, 50_000), (gpu, 100), (CPU, 50_000)]]
    assert chosen == ["fp16", "fp32", "fp32"]


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_gpu_gives_the_cpus_table(digits_checkpoint, precision, compile):
    options = {"suite": ["whitebox", "blackbox-query"], "only": "fgsm-16,pgd7-16,cw-20,square-50"}
    expected = robustvit.evaluate(digits_checkpoint, device="cpu", out="cpu", **options)
    found = robustvit.evaluate(
        digits_checkpoint,
        device="cuda",
        precision=precision,
        compile=compile,
        batch_size=64,
        out="gpu",
        **options,
    )
    for ours, theirs in zip(found.rows, expected.rows, strict=True):
        assert abs(ours.correct - theirs.correct) <= (2 if precision == "fp32" else 8)
        assert ours.errors == 0


@pytest.mark.gpu
def test_a_gpu_trains():
    checkpoint = robustvit.train(
        jigsaw=True, steps=300, device="cuda", precision="bf16", compile=True
    )
    assert checkpoint.training["test"]["top1"] > 80
