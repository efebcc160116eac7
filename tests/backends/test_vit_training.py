"""The hand-written training blocks against autograd through timm's own."""

import pytest
import torch
from timm.models.vision_transformer import Block

from robustvit.backends import onednn
from robustvit.backends.vit_training import can_pack, through_packed
from robustvit.models.timm_internals import each_through


def blocks_and_flows(**options):
    torch.manual_seed(0)
    blocks = torch.nn.ModuleList(Block(24, 2, 2, **{"qkv_bias": True} | options) for _ in range(2))
    for weight in blocks.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return blocks, [torch.randn(*shape, 24, requires_grad=True) for shape in ((5, 7), (1, 3))]


def outputs_and_gradients(run, blocks, flows):
    torch.manual_seed(1)
    outputs = run(blocks, flows)
    loss = sum(output.sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*flows, *blocks.parameters()])]


@pytest.mark.parametrize(("count", "drop_path"), [(2, 0), (1, 0.4)])
def test_outputs_and_every_gradient_are_autograds(count, drop_path):
    blocks, flows = blocks_and_flows(drop_path=drop_path)
    found = outputs_and_gradients(
        lambda *given: through_packed(*given, torch.float32), blocks, flows[:count]
    )
    expected = outputs_and_gradients(each_through, blocks, flows[:count])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not onednn.has_fast_bf16(), reason="needs a processor with bf16")
def test_bf16_only_rounds():
    blocks, flows = blocks_and_flows()
    found = outputs_and_gradients(
        lambda *both: through_packed(*both, torch.bfloat16), blocks, flows
    )
    for ours, exact in zip(found, outputs_and_gradients(each_through, blocks, flows), strict=True):
        assert 0 < (ours - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"qkv_bias": False},
        {"init_values": 0.1},
        {"qk_norm": True},
        {"attn_drop": 0.1},
        {"proj_drop": 0.1},
    ],
    ids=str,
)
def test_blocks_with_other_parts_are_left_to_autograd(options):
    assert can_pack(*blocks_and_flows()) and not can_pack(*blocks_and_flows(**options))
