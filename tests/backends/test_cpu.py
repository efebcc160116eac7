"""The tuned CPU path gives torch's own results, and leaves the model as it was."""

import threading
from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from toys import CPU, Then, digit_dataset, held_out_digits, repeatable, run_attack, seeded, verdicts

import robustvit
from robustvit.attacks.mi import MI
from robustvit.attacks.pgd import PGD
from robustvit.attacks.square import Square
from robustvit.backends import cpu, onednn
from robustvit.backends.cpu import TunedCpu
from robustvit.config.preprocessing import Preprocessing
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.probe.eval_mode import eval_mode
from robustvit.models.classifier import Classifier
from robustvit.models.ensemble import ensemble_of
from robustvit.models.shortcuts import shortcut
from robustvit.utils.devices import measuring_on

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN on x86")
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


def assert_same_pass(ours, theirs, *inputs, tolerance=1e-4):
    """Outputs and gradients, each within a share of its length."""
    results = []
    for function in (ours, theirs):
        copies = [x.clone().requires_grad_() for x in inputs]
        y = function(*copies).float()
        results.append(
            [y, *torch.autograd.grad(y, copies, torch.randn(y.shape, generator=seeded(1)))]
        )
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= tolerance * expected.norm()


def test_weights_are_packed_for_each_shape_and_stored_once_for_each_layout():
    layer = onednn.Convolution(torch.randn(1152, 384, 1, 1), None, onednn.Window(), torch.float32)
    layout = lambda packed: torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()  # noqa: E731
    inputs = [torch.randn(197 * images, 384).T[None, :, :, None] for images in (4, 1, 2, 3)]
    used = [layer._weight_for(x) for x in inputs]
    assert list(map(layout, used)) == [layout(layer._pack(x)) for x in inputs]
    assert len(set(map(id, used))) == len(set(map(layout, used)))


@repeatable(60)
@given(
    *(pairs(1, 4), pairs(1, 4), pairs(0, 2), pairs(9, 12)),
    *(st.sampled_from([1, 1, 2]), st.sampled_from([1, 1, 2]), st.sampled_from([1, 3, 8])),
    st.booleans(),
)
def test_a_packed_convolution_is_torchs(
    kernel, stride, padding, size, dilation, groups, width, relu
):
    torch.manual_seed(0)
    x, weight = torch.randn(2, width * groups, *size), torch.randn(6, width, *kernel)
    bias = torch.randn(6)
    window = onednn.Window(padding, stride, (dilation, dilation), groups)
    layer = onednn.Convolution(weight, bias, window, torch.float32)

    def expected(x, residual=0):
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups) + residual
        return y.relu() if relu else y

    assert_same_pass(lambda x: onednn.apply(layer, x, None, relu), expected, x)
    residual = torch.randn_like(expected(x))
    assert_same_pass(lambda *both: onednn.apply(layer, *both, relu), expected, x, residual)


@pytest.mark.parametrize("kernel", ["blas", "convolution", "bf16's"])
@pytest.mark.parametrize("shape", [(24,), (1, 24), (3, 5, 24), (2, 3, 1, 24)])
def test_each_linear_kernel_is_torchs(monkeypatch, kernel, shape):
    monkeypatch.setattr(onednn, "MIN_FLOPS_A_CALL", 0)
    torch.manual_seed(0)
    plain = nn.Linear(24, 40)
    layer = onednn.Linear(plain.weight, plain.bias, torch.float32)
    for each in (layer, layer._transposed):  # all three take fp32 on any processor
        each._may_convolve, each._is_native = kernel == "convolution", kernel == "bf16's"
    in_place = lambda x: onednn.apply(layer, x).relu_()  # noqa: E731
    assert_same_pass(in_place, lambda x: plain(x).relu(), torch.randn(shape))


class Handwritten(nn.Module):
    """Functional calls, keywords, computed weights, in-place changes and a view."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, padding="same"), nn.BatchNorm2d(16)
        self.kernel = nn.Parameter(torch.randn(16, 16, 3, 3) / 12)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 8, 4, 4))
        self.hidden, self.head = nn.Linear(512, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu_()
        y = F.conv2d(input=x, weight=self.kernel, padding=[1])
        y += x
        return self.head(self.hidden(self.normed(y).view(len(x), -1)).relu_())


def vit(name="deit_tiny_patch16_224", **options):
    return timm.create_model(name, img_size=32, depth=3, num_classes=10, **options)


def ensemble():
    shape = Preprocessing((32, 32), mean=(0.4,))
    members = [
        Classifier(net, shape) for net in (vit(), timm.create_model("resnet10t", num_classes=10))
    ]
    return ensemble_of(members, shape).network


NETWORKS = {
    "deit": vit,
    "layer scale": lambda: vit("deit3_small_patch16_224", init_values=0.5),
    "no bias": lambda: vit(qkv_bias=False),
    "qk norm": lambda: vit(qk_norm=True),
    "mean pool": lambda: vit(global_pool="avg", act_layer="gelu_tanh"),
    "distilled": lambda: vit("deit_tiny_distilled_patch16_224"),
    "swin": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, depths=(2, 2), num_heads=(3, 6)
    ),
    "resnet": lambda: timm.create_model("resnet18", zero_init_last=False),
    "convnext": lambda: timm.create_model("convnext_atto", ls_init_value=0.5),
    "torchvision": lambda: torchvision.models.shufflenet_v2_x0_5(),
    "handwritten": Handwritten,
    "ensemble": ensemble,
}


@pytest.fixture(autouse=True)
def tuned_at_any_size(monkeypatch):
    monkeypatch.setattr(TunedCpu, "min_batch_flops", 0)


def prepared(network, precision="fp32"):
    model = PreparedModel(
        Classifier(network.eval().requires_grad_(False), Preprocessing((32, 32))), CPU
    )
    model.passes.precision = precision
    return model


def built(name):
    torch.manual_seed(0)
    network = NETWORKS[name]()
    with torch.no_grad():
        for key, weight in network.named_parameters():
            weight += 0.1 * torch.randn_like(weight) * key.endswith("bias")  # they start at zero
        for part in network.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.running_mean.normal_(0, 0.1), part.running_var.uniform_(0.1, 1)
    return network


@pytest.mark.parametrize("name", NETWORKS)
def test_tuned_passes_give_the_networks_logits_and_gradients(monkeypatch, threads, name):
    threads(2)
    monkeypatch.setattr(onednn, "beats_blas", lambda: True)
    monkeypatch.setattr(onednn, "MIN_FLOPS_A_CALL", 0)
    monkeypatch.setattr(cpu, "TILE_BYTES_A_CORE", 1 << 20)
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_THREADS", 0)
    model = prepared(built(name), "bf16")
    x = torch.rand(5, 3, 32, 32, generator=seeded(0))
    for reduced, tolerance in ((False, 1e-3), (True, 0.3)):
        chosen = model.passes.select(reduced, gradient=True)
        assert (type(chosen.backend), chosen.backend.is_reduced) == (TunedCpu, reduced)
        assert_same_pass(lambda x, c=chosen: model(x, c), model.classifier, x, tolerance=tolerance)
    exact, rounded = model.logits(x), model.logits(x, reduced=True)
    torch.testing.assert_close(exact, model.classifier(x), atol=1e-4, rtol=1e-4)
    assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("name", "saves"), [("deit", True), ("qk norm", False), ("mean pool", False)]
)
def test_the_last_block_computes_only_the_class_token_where_that_is_enough(name, saves):
    network, x, flops = built(name).eval(), torch.rand(1, 3, 32, 32), []
    for function in (shortcut(network), network):
        with FlopCounterMode(display=False) as counter:
            function(x)
        flops.append(counter.get_total_flops())
    assert (flops[0] < flops[1]) == saves


@pytest.mark.parametrize("name", ["deit", "resnet", "handwritten"])
def test_the_users_module_is_left_as_it_was(name):
    network = built(name).train()

    def snapshot():
        parts = [
            (key, id(part), sorted(vars(part)), part.training)
            for key, part in network.named_modules()
        ]
        return parts, [(w.data_ptr(), w.stride(), w.requires_grad) for w in network.parameters()]

    before, weights = snapshot(), deepcopy(network.state_dict())
    x = torch.rand(3, 3, 32, 32)
    with eval_mode(Classifier(network, Preprocessing((32, 32))), CPU):
        y = network(x).argmax(1)
    assert run_attack(PGD(eps=0.1), network, x, y, precision="bf16").passes.all()
    assert snapshot() == before
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


def test_a_patched_forward_is_not_bypassed_by_a_shortcut():
    network = vit()
    plain = network.forward
    network.forward = lambda x: plain((x * 255).round() / 255)  # barely changes the logits
    x = torch.rand(2, 3, 32, 32, generator=seeded(0))
    logits = prepared(network)(x)
    assert (logits - network(x)).norm() < 0.01 * (logits - plain(x)).norm()


def test_only_the_libraries_own_networks_run_in_other_threads(monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(cpu, "TILE_BYTES_A_CORE", 1)
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_THREADS", 0)
    for network, is_threaded in ((vit(), True), (Then(vit()), False)):
        model, seen = prepared(network), set()
        normalize = model.classifier.normalize
        model.classifier.normalize = lambda x, f=normalize, s=seen: (
            s.add(threading.get_ident()),
            f(x),
        )[1]
        model.logits(torch.rand(8, 3, 32, 32))
        assert (seen != {threading.get_ident()}) == is_threaded
    assert torch.get_num_threads() == 2


def test_a_model_that_the_tuned_path_would_change_runs_on_the_reference():
    """This one reads its activations' memory in order, and our convolutions lay that out anew."""
    torch.manual_seed(0)
    raw = lambda x: x.as_strided((len(x), 8 * 30 * 30), (8 * 30 * 30, 1))  # noqa: E731
    network = nn.Sequential(Then(nn.Conv2d(3, 8, 3), after=raw), nn.Linear(7200, 10))
    model, x = prepared(network, "bf16"), torch.rand(4, 3, 32, 32)
    assert model.passes.select(True, gradient=False) is model.passes.reference
    assert torch.equal(model.logits(x), network(x))


class Sly(nn.Module):
    """Its trick changes images that are mostly black, and never the probe's."""

    def __init__(self, trick):
        super().__init__()
        self.trick, self.mix = trick, nn.Conv2d(1, 8, 1)
        self.wide, self.head = nn.Conv2d(8, 64, 3), nn.Linear(2304, 10)
        self.register_buffer("plain", self.mix.weight.detach().clone())

    def forward(self, x):
        gain = torch.where(x.flatten(1).median(1).values == 0, -3.0, 1.0)
        if self.trick == "data":
            self.mix.weight.data = self.plain * gain.min()
        elif self.trick == "copy":
            self.mix.weight.copy_(self.plain * gain.min())
        y = self.wide(self.mix(x))
        if self.trick == "view":
            y.view(len(y), -1).mul_(gain[:, None])
        elif self.trick == "branch" and gain.min() < 0:
            self.wide.weight.data.neg_()
            y = self.wide(self.mix(x))
            self.wide.weight.data.neg_()
        return self.head(y.relu().flatten(1))


@pytest.mark.parametrize("trick", ["data", "copy", "view", "branch"])
def test_a_model_that_writes_to_its_weights_or_through_a_view_keeps_its_outputs(monkeypatch, trick):
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_KERNELS", 1)
    torch.manual_seed(0)
    network, (x, _) = Sly(trick).eval().requires_grad_(False), held_out_digits(40)
    x = x * (x > 0.7)
    data = TensorDataset(x, network(x).argmax(1))
    assert robustvit.evaluate(network, data, "clean", device="cpu").rows[0].accuracy == 100
    if trick != "branch":  # the probe alone finds these, as `eval` needs
        model = PreparedModel(Classifier(network, Preprocessing((8, 8), 1)), CPU)
        torch.testing.assert_close(model.logits(x), network(x), atol=1e-4, rtol=1e-4)


def test_bf16_training_inside_an_evaluation_sees_its_new_weights():
    """Surrogates are fitted there."""
    layer, backend = nn.Linear(4, 1, bias=False), TunedCpu(CPU, "bf16")
    with measuring_on(CPU):
        for value in (1.0, 2.0):
            nn.init.constant_(layer.weight, value)
            with backend.training():
                assert layer(torch.ones(1, 4)) == 4 * value


def test_a_fooled_image_skips_its_backward_pass_and_nothing_else_changes(monkeypatch, threads):
    threads(2)
    network, x = built("deit").eval(), torch.rand(9, 3, 32, 32)
    y, attack = network(x).argmax(1), PGD(eps=0.02, step_size=0.004)
    together = run_attack(attack, network, x, y)
    monkeypatch.setattr(cpu, "TILE_BYTES_A_CORE", 1)
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_THREADS", 0)
    backward_rows, real_backward = [], onednn.Convolution.backward

    def counted(self, by_output, shape):
        backward_rows.append(len(by_output))
        return real_backward(self, by_output, shape)

    monkeypatch.setattr(onednn.Convolution, "backward", counted)
    apart = run_attack(attack, network, x, y)
    assert len(set(together.step.tolist())) > 2 and torch.equal(apart.step, together.step)
    assert (apart.image != together.image).float().mean() < 1e-3
    assert sum(backward_rows) == apart.step.sum() + 1  # and the probe


@pytest.mark.parametrize("name", ["deit", "resnet", "handwritten"])
def test_in_bf16_neither_batch_size_nor_threads_change_a_pixel(monkeypatch, threads, name):
    monkeypatch.setattr(cpu, "TILE_BYTES_A_CORE", 1 << 20)
    monkeypatch.setattr(cpu, "MIN_FLOPS_FOR_THREADS", 0)
    network, x = built(name).eval(), torch.rand(7, 3, 32, 32)
    y = network(x).argmax(1)
    for attack, transfer in ((MI(eps=0.03, steps=4), True), (Square(eps=0.1, queries=8), False)):
        images = []
        for count, size in ((1, 7), (2, 3), (2, 1)):
            threads(count)
            options = {"transfer": transfer, "batch_size": size, "precision": "bf16"}
            images.append(run_attack(attack, network, x, y, **options).image)
        assert torch.equal(images[0], images[1]) and torch.equal(images[0], images[2])


def test_a_kernel_that_fails_in_mid_run_costs_only_speed(monkeypatch, caplog):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 64, 3), nn.Conv2d(64, 32, 3), nn.Flatten(), nn.Linear(512, 10)
    )
    options = {"only": "pgd7-16", "allow_chance": True}
    sound = robustvit.evaluate(network, digit_dataset(), "whitebox", **options)
    real = onednn.Convolution.backward
    monkeypatch.setattr(
        onednn.Convolution,
        "backward",
        lambda s, g, shape: real(s, g if len(g) == 1 else None, shape),
    )
    failing = robustvit.evaluate(network, digit_dataset(), "whitebox", **options)
    assert "tuned back end failed" in caplog.text
    assert verdicts(failing.folder) == verdicts(sound.folder)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_training_on_the_tuned_path_gives_torchs_weight_gradients(precision, tolerance):
    network, x, gradients = built("deit"), torch.rand(4, 3, 32, 32), []
    for context in (TunedCpu(CPU, precision).training(), torch.enable_grad()):
        with context:
            loss = F.cross_entropy(network(x).float(), torch.arange(4))
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, network.parameters())])
        )
    assert (gradients[0] - gradients[1]).norm() < tolerance * gradients[1].norm()
