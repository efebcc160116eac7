"""The model wrapper: it owns precision, compilation, batch size and pass counts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustvit.devices import is_out_of_memory
from robustvit.errors import RobustvitError, first_line
from robustvit.models.classifier import Classifier, device_of
from robustvit.models.loading import classes_for
from robustvit.models.shortcuts import body_and_head

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Lifts small gradients above fp16's floor. A power of two, so that fp32 is unchanged by it.
GRADIENT_SCALE = 256.0
CPU_ACTIVATION_BYTES = 256 << 20
LARGEST_BATCH = 512


@contextmanager
def borrowed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Frozen, in evaluation mode and on `device` for now; as it was afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    home = device_of(module)
    try:
        module.eval().requires_grad_(False).to(device)
        yield
    finally:
        module.to(home)
        for weight in trainable:
            weight.requires_grad_(True)
        for part, training in modes:
            part.training = training


class Runner:
    """Runs a model that is already `borrowed`."""

    def __init__(self, model: Classifier, device: torch.device, batch_size: int | None = None):
        self.model, self.device = model, device
        self.forward_passes = self.backward_passes = 0
        self.compiled: Callable[..., Tensor] | None = None

        shape = (1, model.preprocessing.channels, *model.preprocessing.size)
        probe = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
        output, activation_bytes = self._probe(probe)
        self.signature: list[float] = output[0, :8].nan_to_num().tolist()
        self.classes = model.classes or classes_for(output.shape[1])
        if len(self.classes) != output.shape[1]:
            counts = f"{output.shape[1]} outputs, but {len(self.classes)} classes are named"
            raise RobustvitError(f"{model.name} has {counts}")
        self.gives_probabilities = bool(output.min() >= 0 and abs(output.sum() - 1) < 1e-5)
        self.batch_size = batch_size or self._fitting_batch(activation_bytes)
        self._parts = body_and_head(model.network)
        with torch.no_grad():  # a patched or subclassed part would make the shortcut wrong
            if self._parts and not self.logits(probe).allclose(output, rtol=1e-3, atol=1e-3):
                self._parts = None

    def _probe(self, probe: Tensor) -> tuple[Tensor, int]:
        sizes = [8 * probe.nbytes]  # what an attack itself keeps for a row

        def measure(module: nn.Module, inputs: object, output: object) -> None:
            is_layer = next(module.children(), None) is None
            if (
                is_layer
                and isinstance(output, Tensor)
                and not isinstance(module, nn.Identity | nn.Dropout)
            ):
                sizes.append(output.nbytes)

        with (
            torch.no_grad(),
            self._blamed(probe),
            nn.modules.module.register_module_forward_hook(measure),
        ):
            output = self.model(probe)
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise RobustvitError(
                f"{self.model.name} must return images×classes logits, not {found}"
            )
        return output.float(), sum(sizes)

    def _fitting_batch(self, activation_bytes: int) -> int:
        on_gpu = self.device.type == "cuda"
        room = torch.cuda.mem_get_info(self.device)[0] // 3 if on_gpu else CPU_ACTIVATION_BYTES
        return min(1 << max(room // activation_bytes, 1).bit_length() - 1, LARGEST_BATCH)

    @contextmanager
    def _blamed(self, x: Tensor) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the model is the user's code
            if is_out_of_memory(error):
                raise
            shape = "×".join(map(str, x.shape[1:]))
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RobustvitError(
                f"{self.model.name} failed on {shape} input with {cause}"
            ) from error

    def logits(self, x: Tensor, precision: str = "fp32") -> Tensor:
        """The pure function that gets compiled."""
        size = self.model.preprocessing.size
        if x.shape[2:] != size:  # a surrogate sees the target's pixels
            x = F.interpolate(x, size, mode="bilinear", antialias=True)
        body, head = self._parts or (self.model.network, None)
        x = self.model.normalize(x)
        reduced = precision != "fp32"
        with torch.autocast(self.device.type, DTYPES[precision]) if reduced else nullcontext():
            output = body(x)
        output = output.float() if head is None else head(output.float())
        # The logarithm undoes a final softmax, up to a shift that no loss notices.
        return output.clamp(min=1e-37).log() if self.gives_probabilities else output

    def __call__(self, x: Tensor, precision: str = "fp32", eager: bool = False) -> Tensor:
        self.forward_passes += len(x)
        with self._blamed(x):
            if self.compiled is None or eager:
                return self.logits(x, precision)
            padding = x.new_zeros(self.padded_size(len(x)) - len(x), *x.shape[1:])
            torch.compiler.cudagraph_mark_step_begin()
            # The next replay of a CUDA graph overwrites its outputs, hence the clone.
            return self.compiled(torch.cat([x, padding]), precision)[: len(x)].clone()

    def verdicts(self, x: Tensor) -> Tensor:
        """Eager fp32 logits for any number of images."""
        with torch.no_grad():
            return torch.cat([self(part, eager=True) for part in x.split(self.batch_size)])

    def gradient(self, loss: Tensor, x: Tensor) -> Tensor:
        self.backward_passes += len(x)
        gradient = None
        if loss.requires_grad:
            with self._blamed(x):
                scale = torch.full_like(loss, GRADIENT_SCALE)
                (gradient,) = torch.autograd.grad(loss, x, scale, allow_unused=True)
        if gradient is None:
            raise RobustvitError(
                f"no gradient reaches the input of {self.model.name}; remove its detach or "
                "no_grad, or use the black-box suites"
            )
        return gradient / GRADIENT_SCALE

    def padded_size(self, rows: int) -> int:
        """Compiled code has fixed shapes: the full batch, and two smaller ones for the tail."""
        return next(
            n for n in (self.batch_size // 16, self.batch_size // 4, self.batch_size) if n >= rows
        )

    def stepping(self, step: Callable[..., Any], rows: int) -> Callable[..., Any]:
        """An attack's step, fused into a few kernels when the batch is full."""
        if self.compiled is None or rows != self.batch_size:
            return step
        return _fused(step.__func__).__get__(step.__self__)  # type: ignore[attr-defined]


@cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@contextmanager
def compiling(runners: Iterable[Runner]) -> Iterator[None]:
    """Compile on first use, with CUDA graphs on a GPU. What cannot be compiled runs eagerly."""
    # Every attack, shape and model is one more version of the same few functions.
    with torch._dynamo.config.patch(
        recompile_limit=1024, accumulated_recompile_limit=4096, suppress_errors=True
    ):
        for runner in runners:
            mode = "reduce-overhead" if runner.device.type == "cuda" else None
            runner.compiled = torch.compile(runner.logits, dynamic=False, mode=mode)
        yield
