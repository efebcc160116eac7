"""What the benchmarks share: a clock that waits for the GPU, and a Markdown table."""

import os
import platform
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from robustvit.reporting.markdown import markdown_table
from robustvit.reporting.tables import Table


def seconds(work: Callable[[], object]) -> float:
    """Of the current CUDA device too, if one is in use."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}, torch {torch.__version__}"


def print_table(header: list[str], rows: list[list[object]], labels: int = 1) -> None:
    table = Table("", header, [[str(cell) for cell in row] for row in rows], labels)
    print("\n".join(markdown_table(table)), end="\n\n", flush=True)


class Counted(nn.Module):
    """Counts forward and gradient `passes`. With a `dtype`, the model runs under autocast."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.model, self.dtype, self.passes = model, dtype, np.zeros(2, dtype=int)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype) if self.dtype else nullcontext():
            logits = self.model(x).float()
        self.passes[0] += len(x)
        if logits.requires_grad:
            logits.register_hook(self._count_gradient)
        return logits

    def _count_gradient(self, gradient: Tensor) -> None:
        self.passes[1] += len(gradient)
