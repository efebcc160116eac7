"""The jigsaw branch (Chen et al., 2023): the backbone also learns where each patch belongs."""

from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robustvit.errors import RobustvitError
from robustvit.models.timm_internals import (
    BlockRunner,
    add_positions,
    blocks_for_all_tokens,
    each_through,
    final_features,
    first_tokens,
)


class JigsawBranch(nn.Module):
    """Holds only the head. The backbone is passed in, so that it stays a plain timm model."""

    def __init__(self, backbone: Any, mask_ratio: float, with_positions: bool = False) -> None:
        super().__init__()
        self.is_swin = type(backbone) is SwinTransformer
        if self.is_swin:
            self.grid: tuple[int, int] = tuple(backbone.layers[-1].output_resolution)
            self.places = self.kept = self.grid[0] * self.grid[1]
        elif type(backbone) is VisionTransformer and backbone.num_reg_tokens == 0:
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
        self,
        backbone: Any,
        x: Tensor,
        draws: Tensor,
        classify: bool = True,
        run: BlockRunner = each_through,
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The classifier's features, each kept patch's logits over places, and its true place.

        `x` is normalised. `draws` has a random number for each place; the lowest are kept. `run`
        computes the blocks.
        """
        if self.is_swin:  # windows need every patch, so both tasks share one pass
            features = backbone.forward_features(x)
            places = torch.arange(self.places, device=x.device).expand(len(x), -1)
            return features, self.head(features.flatten(1, 2)), places
        patches = backbone.patch_embed(x)
        places = draws.argsort(1)[:, : self.kept]
        tokens = backbone.norm_pre(self._pieces(backbone, patches, places))
        shared = blocks_for_all_tokens(backbone) if classify else []
        features = None
        if classify:
            tokens, whole = run(shared, [tokens, first_tokens(backbone, patches)])
            features = final_features(backbone, whole)
        (tokens,) = run(list(backbone.blocks)[len(shared) :], [tokens])
        # A ViT that averages its tokens has its last norm after that.
        tokens = backbone.fc_norm(backbone.norm(tokens[:, backbone.num_prefix_tokens :]))
        return features, self.head(tokens), places

    def _pieces(self, backbone: Any, patches: Tensor, places: Tensor) -> Tensor:
        """The class token, if there is one, and the patches at `places`."""
        first = []
        if self.with_positions:
            sizes = [backbone.num_prefix_tokens, self.places]
            *first, patches = add_positions(backbone, patches).split(sizes, 1)
        elif backbone.cls_token is not None:
            first = [backbone.cls_token.expand(len(patches), -1, -1)]
        pieces = patches.gather(1, places[:, :, None].expand(-1, -1, patches.shape[2]))
        return torch.cat([*first, pieces], dim=1)
