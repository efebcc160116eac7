"""On a CPU, give each image a core and a graph of its own.

One large image keeps one core as busy as a batch does. Apart, an image that its forward pass
shows to be fooled can skip the backward pass, which in a batch it could not.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

# With more threads than this, they would queue for Python's interpreter lock.
MOST_THREADS = 16


@cache
def _single_core_workers(count: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(count), threading.Barrier(count)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call copies the process's setting
        started.wait()
        torch.set_num_threads(1)

    list(pool.map(confine, range(count)))
    torch.set_num_threads(count)  # the workers also changed what new threads start with
    return pool


def _on_all_cores(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    cores = torch.get_num_threads()
    # A few leftovers would idle most cores, so each of those gets all of them.
    leftover = len(items) % cores
    apart = len(items) - (leftover if 2 * leftover <= cores else 0)
    return [*_single_core_workers(cores).map(work, items[:apart]), *map(work, items[apart:])]


class RowByRow(torch.autograd.Function):
    """`function(x)`, whose backward pass leaves out the rows that nobody asks about."""

    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        def with_graph(row: Tensor) -> Tensor:
            with torch.enable_grad():
                return function(row)

        context.inputs = [row.detach().requires_grad_() for row in x.split(1)]
        context.outputs = _on_all_cores(with_graph, context.inputs)
        return torch.cat(context.outputs)

    @staticmethod
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        inputs, outputs = context.inputs, context.outputs
        gradient = torch.zeros(len(inputs), *inputs[0].shape[1:])

        def fill(at: int) -> None:
            gradient[at] = torch.autograd.grad(outputs[at], inputs[at], by_output[at, None])[0][0]

        _on_all_cores(fill, by_output.any(1).nonzero()[:, 0].tolist())
        return gradient, None
