"""The CUDA path: fixed shapes, two batches in flight, compiled passes and CUDA graphs."""

import logging
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from robustvit.backends.base import BACKENDS, Backend
from robustvit.backends.layers import Layers
from robustvit.backends.profile import Profile
from robustvit.models.shortcuts import Function

log = logging.getLogger(__name__)
# Recording costs a few steps' time, so only a batch that has lasted this long is recorded.
STEPS_BEFORE_RECORDING = 8
_recorded: WeakSet[Any] = WeakSet()


@cache
def _side_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


def _record(step: Callable[[], None]) -> Any:
    """A graph of the step, which is not run yet. None if it cannot be recorded."""
    # Graphs run one at a time and leave nothing behind, so they can share memory.
    graph, other = torch.cuda.CUDAGraph(), next(iter(_recorded), None)
    # Not `torch.cuda.graph`, which first hands all cached memory back to the driver.
    side, main = _side_stream(torch.cuda.current_device()), torch.cuda.current_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            graph.capture_begin(other and other.pool(), capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
    except Exception:  # some of timm's networks copy from the host in every pass
        log.debug("A step cannot be recorded as a CUDA graph.", exc_info=True)
        return None
    _recorded.add(graph)
    return graph


@BACKENDS.register
class Cuda(Backend):
    """All but its graphs and pinned memory also runs on a CPU, where the tests count its work."""

    name = "cuda"
    lanes = 2
    has_fixed_shapes = True

    def __init__(self, device: torch.device, precision: str = "fp32") -> None:
        super().__init__(device, precision)
        self._on_gpu = self._can_record = device.type == "cuda"
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    @classmethod
    def priority(cls, device: torch.device, compile: bool) -> int:
        # Compiled code needs this back end's fixed shapes, on any device.
        return 2 if device.type == "cuda" or compile else 0

    @classmethod
    def fast_precision(cls, device: torch.device, training: bool = False) -> str:
        if device.type != "cuda":
            return "fp32"
        if not training:
            return "fp16"  # it rounds eight times as finely as bf16
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"

    def prepare(self, network: Function, profile: Profile) -> Function:
        layers = Layers(self.dtype, profile)

        def run(x: Tensor) -> Tensor:
            if profile.is_library_model:  # tensor cores convolve in this layout
                x = x.contiguous(memory_format=torch.channels_last)
            with self._autocast(), layers:
                return network(x)

        return run

    def training(self) -> Any:
        return self._autocast()

    def batch_factor(self, gradient: bool) -> int:
        # Without a gradient, only a layer or two of activations are alive at once.
        return (2 if self.is_reduced else 1) * (1 if gradient else 4)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        return self._compiled[function]

    def replayed(self, step: Callable[[], None]) -> Callable[[], None]:
        if not self._on_gpu:
            return step
        calls, graph = count(), None

        def run() -> None:
            nonlocal graph
            if next(calls) == STEPS_BEFORE_RECORDING and self._can_record:
                graph = _record(step)
                self._can_record = graph is not None
            (graph.replay if graph else step)()

        return run

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        if not self._on_gpu:
            return super().download(values)
        copy, done = values.to("cpu", non_blocking=True), torch.cuda.Event()
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return copy

        return wait

    def upload(self, values: Tensor) -> Tensor:
        return values.pin_memory().to(self.device, non_blocking=True) if self._on_gpu else values

    def _room_for_activations(self) -> int:
        if not self._on_gpu:
            return super()._room_for_activations()
        return torch.cuda.mem_get_info(self.device)[0] // 3
