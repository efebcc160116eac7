"""The jigsaw branch (Chen et al., 2023): the backbone also learns where each patch belongs."""

from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robustvit.errors import RobustvitError
from robustvit.models.timm_internals import add_positions, features_of_patches


class JigsawBranch(nn.Module):
    """Holds only the head. The backbone is passed in, so that it stays a plain timm model."""

    def __init__(self, backbone: Any, mask_ratio: float, with_positions: bool = False) -> None:
        super().__init__()
        self.is_swin = type(backbone) is SwinTransformer
        if self.is_swin:
            self.grid: tuple[int, int] = tuple(backbone.layers[-1].output_resolution)
            self.places = self.kept = self.grid[0] * self.grid[1]
        elif type(backbone) is VisionTransformer and backbone.num_prefix_tokens == 1:
            self.grid = backbone.patch_embed.grid_size
            self.places = backbone.patch_embed.num_patches
            self.kept = max(int(self.places * (1 - mask_ratio)), 1)  # as the authors' code rounds
        else:
            kind = type(backbone).__name__
            raise RobustvitError(f"the jigsaw branch needs a plain ViT or a Swin, not this {kind}")
        if self.places < 2:
            raise RobustvitError("at this input size the jigsaw branch has only one place to guess")
        self.with_positions = with_positions
        width = backbone.num_features
        self.head = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, self.places),
        )

    def forward(
        self, backbone: Any, x: Tensor, draws: Tensor, classify: bool = True
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The classifier's features, each kept patch's logits over places, and its true place.

        `x` is normalised. `draws` has a random number for each place; the lowest are kept.
        """
        if self.is_swin:  # windows need every patch, so both tasks share one pass
            features = backbone.forward_features(x)
            places = torch.arange(self.places, device=x.device).expand(len(x), -1)
            return features, self.head(features.flatten(1, 2)), places
        patches = backbone.patch_embed(x)
        places = draws.argsort(1)[:, : self.kept]
        if self.with_positions:
            tokens = add_positions(backbone, patches)
            class_token, pieces = tokens[:, :1], tokens[:, 1:]
        else:
            class_token, pieces = backbone.cls_token.expand(len(x), -1, -1), patches
        pieces = pieces.gather(1, places[:, :, None].expand(-1, -1, pieces.shape[2]))
        tokens = backbone.norm_pre(torch.cat([class_token, pieces], dim=1))
        placed = self.head(backbone.norm(backbone.blocks(tokens))[:, 1:])
        return features_of_patches(backbone, patches) if classify else None, placed, places
