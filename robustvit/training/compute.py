"""Settings that change how fast a run goes, not what it learns."""

from dataclasses import dataclass

import torch

from robustvit.backends.base import Backend
from robustvit.backends.choice import tuned_backend
from robustvit.config.options import TrainingOptions
from robustvit.training.loader import BatchLoader
from robustvit.utils.cluster import usable_cores

# Pixels to a micro-batch: 16 images of 224×224 on a CPU, and 128 on a GPU.
CPU_MICRO_BATCH_PIXELS, GPU_MICRO_BATCH_PIXELS = 16 * 224 * 224, 128 * 224 * 224
MAX_MICRO_BATCH, MAX_WORKERS = 512, 16
MIN_PIXELS_FOR_COMPILING = 1_000_000 * 224 * 224
# On a CPU, a smaller model's time goes on moving data, which rounding adds to.
MIN_PARAMETERS_FOR_TUNING = 400_000


@dataclass(frozen=True)
class ComputeSettings:
    micro_batch: int
    workers: int
    backend: Backend
    compiled: bool
    # Whether fp32 products may use a GPU's TF32.
    tf32: bool


def choose_compute(
    batches: BatchLoader, parameters: int, device: torch.device, options: TrainingOptions
) -> ComputeSettings:
    """Fill in what the `options` leave open, for a model with that many `parameters`."""
    compile, workers, precision = options.compile, options.workers, str(options.precision)
    pixels, on_gpu = batches.shape.size[0] * batches.shape.size[1], device.type != "cpu"
    if compile is None:
        compile = on_gpu and batches.steps * batches.size * pixels >= MIN_PIXELS_FOR_COMPILING
    if workers is None:
        workers = (
            min(usable_cores() - 1, MAX_WORKERS) if on_gpu and not batches.fits_in_memory else 0
        )
    is_large = on_gpu or parameters >= MIN_PARAMETERS_FOR_TUNING
    kind = tuned_backend(device, compile) if is_large or precision == "bf16" else Backend
    is_exact = precision == "fp32"
    if precision == "auto":
        may_reduce = batches.recipe.optimization.mixed_precision
        precision = kind.fast_precision(device, training=True) if may_reduce else "fp32"
    backend = kind(device, precision)
    room = GPU_MICRO_BATCH_PIXELS if on_gpu else CPU_MICRO_BATCH_PIXELS
    micro_batch = options.micro_batch or min(max(room // pixels, 2), MAX_MICRO_BATCH)
    return ComputeSettings(micro_batch, workers, backend, compile, on_gpu and not is_exact)
