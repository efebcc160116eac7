"""The tuned CPU path: oneDNN with packed weights, on tiles of images that fit in the cache."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.backends import onednn
from robustvit.backends.attention import MAX_KEYS_FOR_PLAIN_ATTENTION
from robustvit.backends.base import BACKENDS, Backend
from robustvit.backends.fusion import fused
from robustvit.backends.layers import Layers, pair
from robustvit.backends.profile import Profile
from robustvit.backends.tiles import MAX_WORKERS, in_tiles
from robustvit.backends.vit_training import can_pack, through_packed
from robustvit.models.shortcuts import Function

ACTIVATION_BYTES_A_CORE = 256 << 20
TILE_BYTES_A_CORE = 32 << 20
# A pass that keeps no activations has room for more images, which then share reading the weights.
FORWARD_TILE = 4
# For an image. Below this, catching the layers costs more than other kernels save.
MIN_FLOPS_FOR_KERNELS = 500_000
# Below this a pass is over before torch's own threads have stopped waiting for more work.
MIN_FLOPS_FOR_THREADS = 100_000_000
RESHAPES: set[Any] = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous}
RESHAPES |= {torch.reshape, torch.flatten}


class CpuLayers(Layers):
    """Attention as plain products, whose backward pass is faster than the fused kernel's."""

    def attention(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **options: Any,
    ) -> Tensor:
        is_unusual = dropout_p or is_causal or any(options.values())
        is_unusual = is_unusual or (attn_mask is not None and not attn_mask.is_floating_point())
        fused_wins = self.dtype == torch.float32 and not query.requires_grad
        if is_unusual or fused_wins or key.shape[-2] > MAX_KEYS_FOR_PLAIN_ATTENTION:
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
            )
        query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
        query, key, value = (part.to(self.dtype) for part in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            scores = onednn.product(query, key.mT, self.dtype)
            shares = (scores if attn_mask is None else scores + attn_mask).softmax(-1)
            return onednn.product(shares.to(self.dtype), value, self.dtype)


class PackedLayers(CpuLayers):
    """For a frozen network: its own linear and convolution weights are packed at first use."""

    profile: Profile

    def __init__(self, dtype: torch.dtype, profile: Profile) -> None:
        super().__init__(dtype, profile)
        self._packs_linear = dtype != torch.float32 or onednn.beats_blas()
        # Tensors that torch's layout may have let share memory, and how often each had changed.
        self.copies: list[tuple[Tensor, int]] = []
        self._packed: dict[tuple[Any, ...], onednn.Convolution | onednn.Linear | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RESHAPES or not args or args[0].is_contiguous():
            return super().__torch_function__(func, types, args, kwargs)
        # Our convolutions put the channels last, where a reshape copies and a view would raise.
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        x, y = args[0], func(*args, **(kwargs or {}))
        if not self.profile.is_library_model and y.data_ptr() != x.data_ptr():
            self.copies += [(x, x._version), (y, y._version)]
        return y

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        copies, self.copies = self.copies, []
        if any(tensor._version != version for tensor, version in copies):
            raise RuntimeError("it writes through a view, which our layout had to copy")

    def _layer(
        self, weight: Tensor, bias: Tensor | None, window: onednn.Window | None
    ) -> onednn.Convolution | onednn.Linear | None:
        own = [weight] if bias is None else [weight, bias]
        if any(id(tensor) not in self.profile.weights for tensor in own):
            return None
        key = (id(weight), id(bias), window)
        if key not in self._packed:
            dtype = torch.float32 if self.stays_exact(weight) else self.dtype
            if weight.dtype != torch.float32 or weight.ndim < 2:
                self._packed[key] = None
            elif window is None:
                self._packed[key] = onednn.Linear(weight, bias, dtype)
            else:
                self._packed[key] = onednn.Convolution(weight, bias, window, dtype)
        return self._packed[key]

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layer = self._layer(weight, bias, None) if self._packs_linear and input.numel() else None
        return onednn.apply(layer, input) if layer else super().linear(input, weight, bias)

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.ndim == 4 and input.numel() and not isinstance(padding, str):
            window = onednn.Window(pair(padding), pair(stride), pair(dilation), groups)
            if layer := self._layer(weight, bias, window):
                return onednn.apply(layer, input)
        return super().conv2d(input, weight, bias, stride, padding, dilation, groups)


@BACKENDS.register
class TunedCpu(Backend):
    name = "cpu"
    min_batch_flops = 6e7

    @classmethod
    def priority(cls, device: torch.device, compile: bool) -> int:
        return 1 if device.type == "cpu" else 0

    @classmethod
    def fast_precision(cls, device: torch.device, training: bool = False) -> str:
        return "bf16" if onednn.has_fast_bf16() else "fp32"

    def is_plain(self, profile: Profile) -> bool:
        return profile.flops < MIN_FLOPS_FOR_KERNELS and not self.is_reduced

    def prepare(self, network: Function, profile: Profile) -> Function:
        if self.is_plain(profile):
            return network
        layers = CpuLayers(self.dtype, profile)
        if onednn.is_available():
            layers, network = PackedLayers(self.dtype, profile), fused(network, self.dtype, profile)

        def run(x: Tensor) -> Tensor:
            with self._autocast(), layers:
                return network(x)

        return run

    def map(self, function: Function, x: Tensor, profile: Profile) -> Tensor:
        if profile.flops < MIN_FLOPS_FOR_KERNELS or not len(x):
            return function(x)
        # A user's own code may not be safe in threads, so all cores share each of its tiles.
        threads = torch.get_num_threads()
        threaded = profile.is_library_model and profile.flops >= MIN_FLOPS_FOR_THREADS
        cores, workers = (1, threads) if threaded else (max(threads, 2), 1)
        rows = max(TILE_BYTES_A_CORE * cores // profile.activation_bytes, cores // 2, 1)
        size = 1 << rows.bit_length() - 1
        if size < FORWARD_TILE and not (self.is_reduced or x.requires_grad):
            size = math.gcd(FORWARD_TILE, max(len(x) // workers, 1))
        elif not self.is_reduced:  # as many tiles, but even ones
            size = math.ceil(len(x) / math.ceil(len(x) / size))
        return in_tiles(function, x, size, threaded, uniform=self.is_reduced)

    @contextmanager
    def training(self) -> Iterator[None]:  # type: ignore[override]
        with self._autocast(), CpuLayers(self.dtype):
            yield

    def through_blocks(self, blocks: Sequence[Any], flows: Sequence[Tensor]) -> list[Tensor]:
        # Scoring the test images is outside `training`, and stays in fp32.
        dtype = self.dtype if torch.is_autocast_enabled("cpu") else torch.float32
        if onednn.arithmetic_for(dtype) == dtype and can_pack(blocks, flows):
            return through_packed(blocks, flows, dtype)
        return super().through_blocks(blocks, flows)

    def _room_for_activations(self) -> int:
        return ACTIVATION_BYTES_A_CORE * min(torch.get_num_threads(), MAX_WORKERS)
