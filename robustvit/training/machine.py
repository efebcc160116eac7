"""Settings that change how fast a run goes, not what it learns."""

from dataclasses import dataclass

import torch

from robustvit.devices import usable_cores
from robustvit.errors import RobustvitError
from robustvit.training.feed import Feed

# Pixels to a micro-batch: 16 images of 224×224 on a CPU, and 128 on a GPU.
MICRO_BATCH_PIXELS = {"cpu": 16 * 224 * 224, "cuda": 128 * 224 * 224}
LARGEST_MICRO_BATCH, MOST_WORKERS = 512, 16
LEAST_PIXELS_FOR_COMPILING = 1_000_000 * 224 * 224


@dataclass(frozen=True)
class Machine:
    micro_batch: int
    workers: int
    bf16: bool
    compiled: bool


def tune(
    batches: Feed,
    device: torch.device,
    precision: str,
    compile: bool | None,
    micro_batch: int | None,
    workers: int | None,
) -> Machine:
    """Fill in what the user has left open."""
    if precision not in ("auto", "fp32", "bf16"):
        raise RobustvitError(f"precision {precision} is not one of auto, fp32, bf16")
    pixels, on_gpu = batches.shape.size[0] * batches.shape.size[1], device.type == "cuda"
    if compile is None:
        compile = on_gpu and batches.steps * batches.size * pixels >= LEAST_PIXELS_FOR_COMPILING
    if workers is None:
        workers = min(usable_cores() - 1, MOST_WORKERS) if on_gpu and batches.cached is None else 0
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = precision == "bf16" or (
        precision == "auto" and has_bf16 and batches.recipe.mixed_precision
    )
    fitting = min(max(MICRO_BATCH_PIXELS[device.type] // pixels, 2), LARGEST_MICRO_BATCH)
    return Machine(micro_batch or fitting, workers, bf16, compile)
