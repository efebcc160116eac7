"""The model wrapper: it owns precision, compilation, batch size and pass counts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import classes_for, model_labels
from robustvit.devices import is_out_of_memory
from robustvit.engine.row_by_row import MOST_THREADS, RowByRow
from robustvit.errors import RobustvitError, first_line
from robustvit.models.classifier import Classifier, device_of, resized
from robustvit.models.shortcuts import body_and_head

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Lifts small gradients above fp16's floor. A power of two, so that fp32 is unchanged by it.
GRADIENT_SCALE = 256.0
ACTIVATION_BYTES_A_CORE = 256 << 20
# Below this, one image is too little work for a core of its own.
LEAST_ACTIVATION_BYTES_APART = 16 << 20
LARGEST_BATCH = 512
LOOKS_FOR_RANDOMNESS, DRAWS_OF_A_RANDOM_MODEL = 6, 20


class ModelFailed(RobustvitError):
    pass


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
        # By precision. A reduced run's few fp32 passes would not repay their own compiling.
        self.compiled: dict[str, Callable[..., Tensor]] = {}

        shape = (1, model.preprocessing.channels, *model.preprocessing.size)
        probe = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
        output, activation_bytes = self._probe(probe)
        self.signature: list[float] = output[0, :8].nan_to_num().tolist()
        self.classes = self.all_classes = model.classes or classes_for(output.shape[1])
        # The outputs that compete, if not all do. `classes` then names only these.
        self.kept: Tensor | None = None
        if len(self.classes) != output.shape[1]:
            counts = f"{output.shape[1]} outputs, but {len(self.classes)} classes are named"
            raise RobustvitError(f"{model.name} has {counts}")
        self.ending = self._ending(probe, output)
        self._is_heavy = activation_bytes >= LEAST_ACTIVATION_BYTES_APART
        self.logit_range = (
            float(output.max() - output[output.isfinite()].amin())
            if output.isfinite().any()
            else 0.0
        )
        self._parts, self.draws = body_and_head(model.network), 1
        with torch.no_grad():
            # A patched or subclassed part would make the shortcut wrong.
            if self._parts and not self.logits(probe).allclose(output, rtol=1e-3, atol=1e-3):
                self._parts = None
            again = (
                model(probe).float() for _ in range(0 if self._parts else LOOKS_FOR_RANDOMNESS)
            )
            if not all(
                each.allclose(output, rtol=1e-4, atol=1e-5, equal_nan=True) for each in again
            ):
                self.draws = DRAWS_OF_A_RANDOM_MODEL
        self.batch_size = batch_size or self._fitting_batch(activation_bytes * self.draws)

    @property
    def is_known(self) -> bool:
        """An unaltered network of a kind whose insides we may reach into."""
        return self._parts is not None

    def restrict_to(self, images: ImageSet) -> None:
        """From now on, only the classes that these images have are the model's outputs."""
        if not images.labelled:
            raise RobustvitError(f"--restrict-classes needs labels, and {images.source} has none")
        kept = np.unique(model_labels(images, self.all_classes, self.model.name))
        if len(kept) < 2:
            raise RobustvitError(f"--restrict-classes: {images.source} has only one class")
        if len(kept) < len(self.all_classes):
            self.kept = torch.from_numpy(kept).to(self.device)
            self.classes = tuple(self.all_classes[at] for at in kept)

    def labels(self, images: ImageSet) -> np.ndarray | None:
        """Each image's place among `classes`, or None if its clean prediction has to serve."""
        if not images.labelled:
            return None
        labels = model_labels(images, self.all_classes, self.model.name)
        return labels if self.kept is None else np.searchsorted(self.kept.cpu().numpy(), labels)

    def competing(self, outputs: Tensor) -> Tensor:
        return outputs if self.kept is None else outputs[:, self.kept]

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
            self._blamed(probe, "; --input-size and --channels change that input"),
            nn.modules.module.register_module_forward_hook(measure),
        ):
            output = self.model(probe)
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise RobustvitError(
                f"{self.model.name} must return images×classes logits, not {found}"
            )
        return output.float(), sum(sizes)

    def _ending(self, probe: Tensor, output: Tensor) -> str | None:
        """A final softmax or sigmoid, which would flatten the gradients that attacks follow."""
        if not (output.min() >= 0 and output.max() <= 1):
            return None
        if abs(output.sum() - 1) < 1e-5:
            return "softmax"
        # Small logits lie in [0,1] too, so only the last operation can tell.
        with suppress(RuntimeError), torch.enable_grad():  # a black box may refuse gradients
            if "Sigmoid" in str(self.model(probe.clone().requires_grad_()).grad_fn):
                return "sigmoid"
        return None

    def _fitting_batch(self, activation_bytes: int) -> int:
        on_gpu = self.device.type == "cuda"
        on_cpu = ACTIVATION_BYTES_A_CORE * min(torch.get_num_threads(), MOST_THREADS)
        room = torch.cuda.mem_get_info(self.device)[0] // 3 if on_gpu else on_cpu
        return min(1 << max(room // activation_bytes, 1).bit_length() - 1, LARGEST_BATCH)

    @contextmanager
    def _blamed(self, x: Tensor, hint: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the model is the user's code
            if is_out_of_memory(error):
                raise
            shape = "×".join(map(str, x.shape[1:]))
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ModelFailed(
                f"{self.model.name} failed on {shape} input with {cause}{hint}"
            ) from error

    def logits(self, x: Tensor, precision: str = "fp32") -> Tensor:
        """The pure function that gets compiled."""
        x = resized(x, self.model.preprocessing.size)
        first = self._one_draw(x, precision)
        if self.draws == 1 or not first.requires_grad:
            return first
        # Expectation over transformation: one draw's verdict, with the gradient of many.
        mean = torch.stack(
            [first, *(self._one_draw(x, precision) for _ in range(self.draws - 1))]
        ).mean(0)
        return first.detach() + (mean - mean.detach())

    def _one_draw(self, x: Tensor, precision: str) -> Tensor:
        body, head = self._parts or (self.model.network, None)
        x = self.model.normalize(x)
        reduced = precision != "fp32"
        with torch.autocast(self.device.type, DTYPES[precision]) if reduced else nullcontext():
            output = body(x)
        output = self.competing(output.float() if head is None else head(output.float()))
        if self.ending is None:
            return output
        # For a softmax this gives the logits up to a shift, which no loss notices.
        odds = output / (1 - output).clamp(min=1e-8) if self.ending == "sigmoid" else output
        return odds.clamp(min=1e-37).log()

    def __call__(self, x: Tensor, precision: str = "fp32", eager: bool = False) -> Tensor:
        self.forward_passes += len(x)
        with self._blamed(x):
            if eager or precision not in self.compiled:
                return self.logits(x, precision)
            padding = x.new_zeros(self.padded_size(len(x)) - len(x), *x.shape[1:])
            torch.compiler.cudagraph_mark_step_begin()
            # The next replay of a CUDA graph overwrites its outputs, hence the clone.
            return self.compiled[precision](torch.cat([x, padding]), precision)[: len(x)].clone()

    def can_go_apart(self, precision: str) -> bool:
        """Only networks that we know are safe to run from several threads."""
        is_plain_cpu = self.device.type == "cpu" and precision == "fp32" and not self.compiled
        fills_the_cores = torch.get_num_threads() <= min(self.batch_size, MOST_THREADS)
        return is_plain_cpu and self._is_heavy and self.is_known and fills_the_cores

    def apart(self, x: Tensor) -> Tensor:
        """fp32 logits, for which `gradient` computes only the `wanted` rows."""
        self.forward_passes += len(x)
        return RowByRow.apply(x, self.logits)

    def verdicts(self, x: Tensor) -> Tensor:
        """Eager fp32 logits for any number of images."""
        with torch.no_grad():
            return torch.cat([self(part, eager=True) for part in x.split(self.batch_size)])

    def gradient(self, loss: Tensor, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        self.backward_passes += len(x) if wanted is None else int(wanted.sum())
        gradient = None
        if loss.requires_grad:
            with self._blamed(x):
                scale = torch.full_like(loss, GRADIENT_SCALE) * (1 if wanted is None else wanted)
                (gradient,) = torch.autograd.grad(loss, x, scale, allow_unused=True)
        # A model that cuts its gradient off is reported like one whose gradient is zero.
        return torch.zeros_like(x) if gradient is None else gradient / GRADIENT_SCALE

    def padded_size(self, rows: int) -> int:
        """Compiled code has fixed shapes: the full batch, and two smaller ones for the tail."""
        return next(
            n for n in (self.batch_size // 16, self.batch_size // 4, self.batch_size) if n >= rows
        )

    def stepping(self, step: Callable[..., Any], rows: int, precision: str) -> Callable[..., Any]:
        """An attack's step, fused into a few kernels when the batch is full."""
        if precision not in self.compiled or rows != self.batch_size:
            return step
        return _fused(step.__func__).__get__(step.__self__)  # type: ignore[attr-defined]


@cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@contextmanager
def compiling(runners: Iterable[Runner], precision: str) -> Iterator[None]:
    """Compile on first use, with CUDA graphs on a GPU."""
    # Every attack, shape and model is one more version of the same few functions.
    with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
        for runner in runners:
            mode = "reduce-overhead" if runner.device.type == "cuda" else None
            runner.compiled[precision] = torch.compile(runner.logits, dynamic=False, mode=mode)
        yield
