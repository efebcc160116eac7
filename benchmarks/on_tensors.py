"""`robustvit.attack` beside torchattacks, call by call, as in a training loop.

    python benchmarks/on_tensors.py

The networks have random weights, since both sides take every step. The weights change between
calls, and the networks are in training mode. Each figure is the median of alternating calls.
"""

import statistics
import time
from collections.abc import Callable
from fnmatch import fnmatch

import click
import timm
import torch
import torchattacks
import torchvision
from common import print_table
from torch import nn

import robustvit

EPS, STEP = 8 / 255, 2 / 255


class SmallCNN(nn.Module):
    """A user's own module, for MNIST."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.hidden, self.head = nn.Linear(1568, 100), nn.Linear(100, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.hidden(self.second(self.first(x).relu()).relu().flatten(1)).relu())


# For each network: how to build it, its input, and the sizes of batch.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, ...]]] = {
    "small CNN": (SmallCNN, (1, 28, 28), (1, 16, 128, 1024)),
    "ResNet-18": (lambda: torchvision.models.resnet18(num_classes=10), (3, 32, 32), (2, 16, 128)),
    "DeiT-Tiny": (lambda: timm.create_model("deit_tiny_patch16_224"), (3, 224, 224), (1, 16)),
}


def medians(model: nn.Module, calls: list[Callable[[], object]], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 4 or sum(sum(own[1:]) for own in times) < seconds:
        for call, own in zip(calls, times, strict=True):
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(1.0001)
            start = time.perf_counter()
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def row(model: nn.Module, x: torch.Tensor, name: str, seconds: float) -> list[str]:
    y, steps = torch.randint(10, (len(x),), device=x.device), {"steps": 10, "step_size": STEP}
    peer = (
        torchattacks.PGD(model, EPS, STEP, 10) if name == "pgd" else torchattacks.FGSM(model, EPS)
    )
    options = {"eps": EPS} | (steps if name == "pgd" else {})
    calls = [lambda: peer(x, y), lambda: robustvit.attack(model, x, y, name, **options)]
    theirs, ours = medians(model, calls, seconds)
    return [f"{1000 * theirs:.2f}", f"{1000 * ours:.2f}", f"{theirs / ours:.2f}"]


@click.command(help=__doc__)
@click.option("--only", default="*", help="A pattern for the networks.")
@click.option("--seconds", default=2.0, show_default=True, help="The least time for each row.")
def main(only: str, seconds: float) -> None:
    device, rows = "cuda" if torch.cuda.is_available() else "cpu", []
    for title, (build, shape, sizes) in NETWORKS.items():
        model = build().to(device)
        for size in sizes if fnmatch(title, only) else ():
            x = torch.rand(size, *shape, device=device)
            rows += [[title, str(size), n, *row(model, x, n, seconds)] for n in ("fgsm", "pgd")]
    print_table(["Network", "Images", "Attack", "torchattacks, ms", "robustvit, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
