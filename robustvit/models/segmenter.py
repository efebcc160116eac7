"""Segmenter (Strudel et al., 2021): a ViT under a mask transformer."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

DECODER_DEPTH, DECODER_DROPOUT, HEAD_WIDTH = 2, 0.1, 64


class MaskTransformer(nn.Module):
    """A token for each class meets the patches, and each patch is scored against each of them."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        heads = next(n for n in range(max(width // HEAD_WIDTH, 1), 0, -1) if width % n == 0)
        dropout = {"proj_drop": DECODER_DROPOUT, "attn_drop": DECODER_DROPOUT}
        self.entry = nn.Linear(width, width)
        self.class_tokens = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(classes, width), std=0.02)
        )
        self.blocks = nn.Sequential(
            *(
                Block(width, heads, qkv_bias=True, norm_layer=nn.LayerNorm, **dropout)
                for _ in range(DECODER_DEPTH)
            )
        )
        self.norm, self.mask_norm = nn.LayerNorm(width), nn.LayerNorm(classes)
        self.of_patches = nn.Linear(width, width, bias=False)
        self.of_classes = nn.Linear(width, width, bias=False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear) and layer.bias is None:
                nn.init.normal_(layer.weight, std=width**-0.5)
            elif isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, patches: Tensor) -> Tensor:
        """Images × patches × classes."""
        classes = self.class_tokens.expand(len(patches), -1, -1)
        tokens = self.norm(self.blocks(torch.cat([self.entry(patches), classes], dim=1)))
        patches, classes = tokens.split([patches.shape[1], classes.shape[1]], dim=1)
        patches = F.normalize(self.of_patches(patches), dim=2)
        classes = F.normalize(self.of_classes(classes), dim=2)
        return self.mask_norm(patches @ classes.mT)


def enlarged(maps: Tensor, height: int, width: int) -> Tensor:
    """Bilinear resizing as two products, whose gradient is far faster than F.interpolate's."""
    down, across = (
        F.interpolate(torch.eye(old, device=maps.device)[None], new, mode="linear")[0]
        for old, new in zip(maps.shape[2:], (height, width), strict=True)
    )
    with torch.autocast(maps.device.type, enabled=False):
        return down.mT @ maps @ across


class Segmenter(nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, MaskTransformer(encoder.embed_dim, classes)
        for pooling in filter(None, (encoder.fc_norm, encoder.attn_pool)):
            pooling.requires_grad_(False)  # never used, and DDP waits for every trainable weight

    def forward(self, x: Tensor) -> Tensor:
        """Images × classes × height × width."""
        patches = self.encoder.forward_features(x)[:, self.encoder.num_prefix_tokens :]
        masks = self.decoder(patches).mT.unflatten(2, self.encoder.patch_embed.grid_size)
        return enlarged(masks.float(), *x.shape[2:])

    def get_classifier(self) -> nn.Module:
        return self.decoder
