"""How a model's pass is computed: the reference, the tuned CPU path, or the CUDA path."""

import torch

from robustvit.backends.base import Backend
from robustvit.backends.cpu import TunedCpu
from robustvit.backends.cuda import Cuda


def tuned_backend(device: torch.device, compile: bool | None = None) -> type[Backend]:
    """The fastest kind for a device. Compiled code needs the CUDA path's fixed shapes."""
    return Cuda if device.type == "cuda" or compile else TunedCpu
