"""The interface of a back end, with the reference as its plainest implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from robustvit.backends.profile import Profile
from robustvit.models.shortcuts import Function
from robustvit.models.timm_internals import each_through
from robustvit.utils.registry import Registry

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_BATCH = 512
BACKENDS: Registry[type["Backend"]] = Registry("robustvit.backends")


@BACKENDS.register
class Backend:
    """Runs a model exactly as it is written, in fp32.

    A subclass computes the same, but faster. Register it with `@BACKENDS.register`, and it is used
    wherever its `priority` is highest and it agrees with this one.
    """

    name = "reference"
    # Batches that the scheduler keeps going at once, so that the device never waits for the host.
    lanes = 1
    # Whether a batch should keep its shape while some of its slots are idle.
    has_fixed_shapes = False
    # In fp32, a batch with less work than this is faster on the reference.
    min_batch_flops = 0.0

    def __init__(self, device: torch.device, precision: str = "fp32") -> None:
        self.device, self.precision, self.dtype = device, precision, DTYPES[precision]

    @property
    def is_reduced(self) -> bool:
        return self.precision != "fp32"

    @classmethod
    def priority(cls, device: torch.device, compile: bool) -> int:
        """Above 0 if it is tuned for `device`. `compile` says that the run will be compiled."""
        return 0

    @classmethod
    def fast_precision(cls, device: torch.device, training: bool = False) -> str:
        """The precision in which a large model runs fastest on `device`."""
        return "fp32"

    def is_plain(self, profile: Profile) -> bool:
        """Whether it would run such a network just as the reference does."""
        return False

    def prepare(self, network: Function, profile: Profile) -> Function:
        """The pass of a frozen network, which stays as it was. `profile` describes it."""
        return network

    def map(self, function: Function, x: Tensor, profile: Profile) -> Tensor:
        """`function(x)`, for a function that treats each row of `x` alone."""
        return function(x)

    def training(self) -> AbstractContextManager:
        """The context for a forward pass of a network whose weights change."""
        return nullcontext()

    def through_blocks(self, blocks: Sequence[Any], flows: Sequence[Tensor]) -> list[Tensor]:
        """Each flow of tokens after a ViT's `blocks`, with gradients for their weights."""
        return each_through(blocks, flows)

    def fitting_batch(self, profile: Profile) -> int:
        """How many images fit a pass with a gradient in fp32."""
        rows = max(self._room_for_activations() // profile.activation_bytes, 1)
        return min(1 << rows.bit_length() - 1, MAX_BATCH)

    def batch_factor(self, gradient: bool) -> int:
        """How many times that batch is worth taking in this precision."""
        return 1

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A pure function of tensors, fused into a few kernels if this back end compiles."""
        return function

    def replayed(self, step: Callable[[], None]) -> Callable[[], None]:
        """A step that changes the same tensors in place at every call, made cheap to repeat."""
        return step

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        """Start a copy to the host. The result waits for that copy alone, not for later work."""
        return values.cpu

    def upload(self, values: Tensor) -> Tensor:
        """A copy on the device, without waiting for the device's earlier work."""
        return values.to(self.device)

    def _room_for_activations(self) -> int:
        return 256 << 20

    def _autocast(self) -> AbstractContextManager:
        if not self.is_reduced:
            return nullcontext()
        # Inside another autocast block, the cache would keep a training run's first weights.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)
