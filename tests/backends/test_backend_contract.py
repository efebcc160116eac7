"""Every registered back end that a CPU can run gives the model's own logits and gradient."""

import pytest
import torch
from toys import CPU, seeded, small_network

from robustvit.backends.base import BACKENDS
from robustvit.config.preprocessing import Preprocessing
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.models.classifier import Classifier

ON_A_CPU = [
    n for n, kind in BACKENDS.items() if kind.priority(CPU, True) or kind.priority(CPU, False)
]


@pytest.mark.parametrize("name", ON_A_CPU)
def test_it_passes_the_check_against_the_reference_and_computes_the_same(name):
    network = small_network().requires_grad_(False)
    model = PreparedModel(Classifier(network, Preprocessing((64, 64))), CPU)
    model.passes.use(BACKENDS[name])
    assert type(model.passes.select(reduced=False, gradient=True).backend) is BACKENDS[name]
    x = torch.rand(3, 3, 64, 64, generator=seeded(0), requires_grad=True)
    ours, theirs = model(x), network(x)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    (expected,) = torch.autograd.grad(theirs[:, 0].sum(), x)
    assert (model.gradient(ours[:, 0], x) - expected).norm() < 1e-2 * expected.norm()
