"""Random numbers as a pure function of a row's key and step.

A generator would tie an image's draws to its neighbours in the batch. A hash does not, and it
gives the same numbers on every device.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from robustvit.threats.base import Norm

_LOW_32 = 0xFFFFFFFF


def key_of(*parts: object) -> int:
    """A 63-bit seed from any values that have a stable repr."""
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(hashed) >> 1


def _mix(x: Tensor) -> Tensor:
    # A 32-bit xorshift-multiply hash. Both factors are below 2**31, so int64 never overflows.
    x = (x >> 16).bitwise_xor_(x).mul_(0x21F0AAAD).bitwise_and_(_LOW_32)
    x = (x >> 15).bitwise_xor_(x).mul_(0x735A2D97).bitwise_and_(_LOW_32)
    return (x >> 15).bitwise_xor_(x)


def uniform(key: Tensor, step: Tensor, count: int) -> Tensor:
    """`count` draws from [0, 1) for each row."""
    first = _mix((key & _LOW_32) ^ _mix(step + 1))[:, None]
    second = _mix(((key >> 32) + step) & _LOW_32)[:, None]
    bits = _mix(_mix(torch.arange(count, device=key.device) ^ first) ^ second)
    return (bits >> 8).float() / 2**24


def noise_like(x: Tensor, key: Tensor, step: Tensor) -> Tensor:
    """Uniform noise in [-1, 1)."""
    return (2 * uniform(key, step, x.shape[1:].numel()) - 1).view(x.shape)


def gaussian_like(x: Tensor, key: Tensor, step: Tensor) -> Tensor:
    """Standard normal noise."""
    return (noise_like(x, key, step) + 2**-24).erfinv() * 2**0.5


def random_start(state: dict[str, Tensor], threat: Norm, eps: float) -> Tensor:
    """A random point within `eps` of each clean image of an attack's `state`."""
    clean, key, step = state["clean"], state["key"], state["step"]
    return threat.random_point(
        clean, eps, noise_like(clean, key, step), lambda: uniform(key, step + 1, 1)[:, 0]
    )


def image_seeds(seed: int, names: Sequence[str], device: torch.device) -> Tensor:
    """Each image's `key`. It depends on the image's name, and not on its place in a batch."""
    return torch.tensor([key_of(seed, name) for name in names], device=device)
