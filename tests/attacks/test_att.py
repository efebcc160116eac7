import pytest
import torch
from toys import hard_model, run_cells, seeded, small_network

import robustvit
from robustvit import RobustvitError
from robustvit.models import damped_vit

X = torch.rand(3, 3, 32, 32, generator=seeded(0))


def vit():
    return small_network("test_vit", img_size=32, patch_size=8, init_values=0.5)


def gradient(logits_of, x=X):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(logits_of(x)[:, 0].sum(), x)[0]


def test_damping_changes_only_the_gradient_and_keeps_images_apart():
    network = vit()
    assert torch.allclose(damped_vit.damped_logits(network, X), network(X), atol=1e-5)
    damped = gradient(lambda x: damped_vit.damped_logits(network, x))
    alone = gradient(lambda x: damped_vit.damped_logits(network, x), X[:1])
    assert torch.allclose(damped[:1], alone, atol=1e-6)
    assert damped.norm() < 0.9 * gradient(network).norm()


def test_with_factors_of_one_the_gradient_is_timms(monkeypatch):
    for name in ("ATTENTION", "BEFORE_ATTENTION", "AFTER_MLP", "EXTREMES", "SHARE_WITH_ATTENTION"):
        monkeypatch.setattr(damped_vit, name, 1)
    network = vit()
    ours = gradient(lambda x: damped_vit.damped_logits(network, x))
    assert torch.allclose(ours, gradient(network), atol=1e-6)


def test_the_attack_follows_the_damped_gradient(monkeypatch):
    def crafted():
        return robustvit.attack(vit(), X, name="att", eps=0.05, steps=2, seed=0)

    before = crafted()
    monkeypatch.setattr(damped_vit, "AFTER_MLP", 0)
    assert not torch.equal(before, crafted())


def test_it_has_a_cell_only_on_a_vit():
    cells = "{id: mi, attack: mi, eps: 0.1}, {id: att, attack: att, eps: 0.1}"
    options = {"key": "transfer", "surrogates": [hard_model()]}
    assert [cell for cell in run_cells(cells, **options).cells if "att" in cell] == []
    with pytest.raises(RobustvitError, match="needs one of timm's ViTs"):
        run_cells(cells, only=["*/att"], out="alone", **options)
    with pytest.raises(RobustvitError, match="needs one of timm's ViTs"):
        robustvit.attack(hard_model(), X[:, :1, :8, :8], name="att", eps=0.1)
