"""Choose the device, and the back end that is fastest on it."""

import os

import torch

from robustvit.backends.base import BACKENDS, Backend
from robustvit.errors import RobustvitError


def tuned_backend(device: torch.device, compile: bool = False) -> type[Backend]:
    return max(BACKENDS.values(), key=lambda kind: kind.priority(device, compile))


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device called `name`. By default it is this rank's GPU, if there is one."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name or "cpu")
    except RuntimeError as error:
        raise RobustvitError(f"--device {name} is unknown; use cpu, cuda or cuda:N") from error
    if not tuned_backend(device).priority(device, compile=False):
        raise RobustvitError(f"--device {name} is not supported; use cpu, cuda or cuda:N")
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= (found := torch.cuda.device_count()):
        raise RobustvitError(f"cuda:{index} is not available: torch sees {found} CUDA devices")
    return torch.device("cuda", index)
