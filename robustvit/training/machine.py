"""Settings that change how fast a run goes, not what it learns."""

from dataclasses import dataclass

import torch

from robustvit.backends import tuned_backend
from robustvit.backends.base import Backend
from robustvit.devices import usable_cores
from robustvit.errors import RobustvitError
from robustvit.training.feed import Feed

# Pixels to a micro-batch: 16 images of 224×224 on a CPU, and 128 on a GPU.
MICRO_BATCH_PIXELS = {"cpu": 16 * 224 * 224, "cuda": 128 * 224 * 224}
LARGEST_MICRO_BATCH, MOST_WORKERS = 512, 16
LEAST_PIXELS_FOR_COMPILING = 1_000_000 * 224 * 224
# On a CPU, a smaller model's time goes on moving data, which rounding adds to.
MIN_PARAMETERS_FOR_TUNING = 1_000_000


@dataclass(frozen=True)
class Machine:
    micro_batch: int
    workers: int
    backend: Backend
    compiled: bool
    # Whether fp32 products may use a GPU's TF32.
    tf32: bool = False


def tune(
    batches: Feed,
    parameters: int,
    device: torch.device,
    precision: str,
    compile: bool | None,
    micro_batch: int | None,
    workers: int | None,
) -> Machine:
    """Fill in what the user has left open, for a model with that many `parameters`."""
    if precision not in ("auto", "fp32", "bf16"):
        raise RobustvitError(f"precision {precision} is not one of auto, fp32, bf16")
    pixels, on_gpu = batches.shape.size[0] * batches.shape.size[1], device.type == "cuda"
    if compile is None:
        compile = on_gpu and batches.steps * batches.size * pixels >= LEAST_PIXELS_FOR_COMPILING
    if workers is None:
        workers = min(usable_cores() - 1, MOST_WORKERS) if on_gpu and batches.cached is None else 0
    is_large = on_gpu or parameters >= MIN_PARAMETERS_FOR_TUNING
    kind = tuned_backend(device, compile) if is_large or precision == "bf16" else Backend
    is_exact = precision == "fp32"
    if precision == "auto":
        may_reduce = batches.recipe.mixed_precision
        precision = kind.fast_precision(device, training=True) if may_reduce else "fp32"
    backend = kind(device, precision)
    fitting = min(max(MICRO_BATCH_PIXELS[device.type] // pixels, 2), LARGEST_MICRO_BATCH)
    return Machine(micro_batch or fitting, workers, backend, compile, on_gpu and not is_exact)
