"""Attention as plain products, with its backward pass, for the CPU's hand-written ViT blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from robustvit.backends.onednn import product

# Past this many keys, the scores that plain products store outgrow the cache.
MAX_KEYS_FOR_PLAIN_ATTENTION = 1024


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Queries, keys and values as images × heads × tokens × channels."""
    parts = qkv.view(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    # With several images, every product would otherwise copy its factors.
    return (parts.contiguous() if len(qkv) > 1 else parts).unbind()


class Attention(NamedTuple):
    """The queries are already scaled. Results are images × tokens × heads × channels."""

    query: Tensor
    key: Tensor
    value: Tensor
    shares: Tensor

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> "Attention":
        return cls(query, key, value, product(query, key.mT, query.dtype).softmax(3))

    def mixed(self) -> Tensor:
        return product(self.shares, self.value, self.value.dtype).transpose(1, 2)

    def backward(self, by_mixed: Tensor) -> list[Tensor]:
        """The gradients by the queries, the keys and the values."""
        query, key, value, shares = self
        by_mixed = by_mixed.view(len(query), query.shape[2], query.shape[1], -1).transpose(1, 2)
        by_mixed = by_mixed.contiguous() if len(query) > 1 else by_mixed
        by_shares = product(by_mixed, value.mT, value.dtype)
        by_scores = torch._softmax_backward_data(by_shares, shares, 3, value.dtype)
        factors = ((by_scores, key), (by_scores.mT, query), (shares.mT, by_mixed))
        return [product(left, right, value.dtype).transpose(1, 2) for left, right in factors]
