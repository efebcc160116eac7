import torch
from toys import (
    seeded,
)

import robustvit
from robustvit.models.timm_internals import attention_map


def test_attention_maps_rebuild_timms_own_attention_output(digits_checkpoint):
    block = robustvit.load(digits_checkpoint).network.blocks[0]
    tokens = torch.randn(2, 17, 32, generator=seeded(0))
    values = block.attn.qkv(block.norm1(tokens))[:, :, 64:].unflatten(2, (4, 8)).transpose(1, 2)
    rebuilt = block.attn.proj((attention_map(block, tokens) @ values).transpose(1, 2).flatten(2))
    assert torch.allclose(rebuilt, block.attn(block.norm1(tokens)), atol=1e-5)
