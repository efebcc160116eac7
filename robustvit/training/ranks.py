"""The processes that train one model together."""

import atexit
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from robustvit.errors import RobustvitError
from robustvit.utils.cluster import rank_and_world


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world: int = 1

    def total(self, values: Tensor) -> Tensor:
        if self.world > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values

    def anyone(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it. It also makes them wait for each other."""
        return (self.total(torch.tensor(flags, dtype=torch.int32)) > 0).tolist()


def join_ranks(device: torch.device, alone: bool) -> Ranks:
    rank, world = (0, 1) if alone else rank_and_world()
    if world > 1 and not dist.is_initialized():
        if device.type == "cuda":
            if device.index != int(os.environ.get("LOCAL_RANK", 0)):
                raise RobustvitError("each rank needs a GPU of its own; use --device cuda")
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)  # kept until then: a sweep trains many models
    return Ranks(device, rank, world)
