"""On a CPU, run a batch as tiles of a few images, each with an autograd graph of its own.

A tile's activations stay in the cache, and a tile whose images are all finished skips its
backward pass. A large model's tile is one image, which no other image can then influence.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from robustvit.models.shortcuts import Function

# More threads than this would queue for Python's interpreter lock.
MAX_WORKERS = 16
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


@cache
def _workers(cores: int) -> ThreadPoolExecutor:
    count = min(cores, MAX_WORKERS)
    pool, started = ThreadPoolExecutor(count), threading.Barrier(count)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call copies the process's setting
        started.wait()
        torch.set_num_threads(cores // count)

    list(pool.map(confine, range(count)))
    torch.set_num_threads(cores)  # the workers also changed what new threads start with
    return pool


def _in_threads(work: Callable[[Any], Any], items: Sequence[Any], uniform: bool) -> list[Any]:
    cores = torch.get_num_threads()
    count = min(cores, MAX_WORKERS)
    # A few leftovers would idle most cores, so each of those gets all of them.
    leftover = 0 if uniform else len(items) % count
    apart = 0 if cores == 1 else len(items) - (leftover if 2 * leftover <= count else 0)
    return [*_workers(cores).map(work, items[:apart]), *map(work, items[apart:])]


def _in_turn(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(work, items))


def in_tiles(function: Function, x: Tensor, size: int, threaded: bool, uniform: bool) -> Tensor:
    """`function(x)`, `size` rows at a time, with a core for each tile if `threaded`.

    With `uniform`, every tile has the same shape and number of threads. Kernels then sum in the
    same order whatever the batch, which reduced precision needs to round the same way.
    """
    rows, mapper = len(x), partial(_in_threads, uniform=uniform) if threaded else _in_turn
    if uniform and rows % size:
        x = torch.cat([x, x[:1].detach().expand(-rows % size, *x.shape[1:])])
    if x.requires_grad and torch.is_grad_enabled():
        return _Tiled.apply(x, function, size, mapper)[:rows]
    return torch.cat(mapper(torch.no_grad()(function), x.split(size)))[:rows]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, function: Function, size: int, mapper: Mapper) -> Tensor:
        context.inputs = [tile.detach().requires_grad_() for tile in x.split(size)]
        context.outputs = mapper(torch.enable_grad()(function), context.inputs)
        context.size, context.mapper, context.shape = size, mapper, x.shape
        return torch.cat(context.outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor, None, None, None]:
        gradient, by_tile = by_output.new_zeros(context.shape), by_output.split(context.size)

        def fill(at: int) -> None:
            # Some attacks go back through one pass several times.
            (found,) = torch.autograd.grad(
                context.outputs[at], context.inputs[at], by_tile[at], True, allow_unused=True
            )
            if found is not None:
                gradient[at * context.size :][: len(found)] = found

        tiles = enumerate(zip(context.outputs, by_tile, strict=True))
        wanted = [at for at, (output, by) in tiles if output.requires_grad and by.any()]
        context.mapper(fill, wanted)
        return gradient, None, None, None
