"""Keep freed memory for the next training step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# Left alone, glibc moves up to this threshold for mapping, and twice that for trimming.
MAX_MMAP_THRESHOLD = 32 << 20


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns freed activations to the system. Taking them back costs a fifth of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * MAX_MMAP_THRESHOLD)
        libc.malloc_trim(0)
