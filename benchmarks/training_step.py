"""Time a training step of DeiT-S: a bare timm loop, ours, and ours with the jigsaw branch.

    python benchmarks/training_step.py [--data imagenet-folders]

The three take turns, and each one's median counts. Where the device has bf16, the bare loop also
runs under autocast. On a GPU ours is compiled, unless --no-compile says otherwise.
With --data it also times the loader with ImageNet's augmentation.
"""

import os
from statistics import median

import click
import numpy as np
import timm
import torch
import torch.nn.functional as F
from common import hardware, print_table, seconds
from torch.utils.data import TensorDataset

from robustvit.backends.choice import choose_device, tuned_backend
from robustvit.config.options import TrainingOptions
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.data.labels.classes import imagenet_classes
from robustvit.data.source import DataSource
from robustvit.training.batches import Batches
from robustvit.training.compute import choose_compute
from robustvit.training.initial_model import initial_model
from robustvit.training.loader import Batch
from robustvit.training.objectives import make_objective
from robustvit.training.ranks import Ranks
from robustvit.training.trainer import Trainer
from robustvit.utils.memory import keeping_freed_memory


def bare_step(batch: Batch, device: torch.device, autocast: bool):
    model = timm.create_model("deit_small_patch16_224", drop_path_rate=0.1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0.05)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(batch.x.to(device)), batch.target.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_step(batch: Batch, device: torch.device, jigsaw: bool, compile: bool):
    # Without EMA, which the bare loop lacks too.
    changes = {"jigsaw": jigsaw, "ema_decay": None, "batch_size": len(batch)}
    recipe, classes = read_recipe("imagenet-small", changes), imagenet_classes()
    start = initial_model(recipe, classes, (3, 224, 224))
    images = DataSource(TensorDataset(batch.x, batch.label)).open()
    batches = Batches(images, classes, start.model.preprocessing, recipe, seed=0)
    parameters = sum(weight.numel() for weight in start.model.parameters())
    options = TrainingOptions(compile=compile, micro_batch=len(batch), workers=0)
    compute = choose_compute(batches, parameters, device, options)
    trainer = Trainer(make_objective(start, recipe), Ranks(device), batches, compute)
    return lambda: trainer.step(0, iter([batch]))


def loader_rate(data: str, workers: int) -> float:
    images = DataSource(data).open()
    recipe = read_recipe("imagenet-small", {"batch_size": 32})
    batches = Batches(images, images.classes, Preprocessing(), recipe, seed=0)
    steps = range(16 * max(workers, 1))
    stream = batches.stream(steps, [np.arange(batches.units)], workers, pin=False)
    next(stream)  # the workers have started
    return (len(steps) - 1) * batches.size / seconds(lambda: list(map(len, stream)))


@click.command(help=__doc__)
@click.option("--data", help="Photographs for the loader.")
@click.option("--device")
@click.option("--rounds", default=5)
@click.option("--compile/--no-compile", default=True)
def main(data: str | None, device: str | None, rounds: int, compile: bool) -> None:
    where = choose_device(device)
    if where.type == "cuda":
        torch.cuda.set_device(where)
    size = 128 if where.type == "cuda" else 16
    label = torch.arange(size)
    batch = Batch(torch.rand(size, 3, 224, 224), label, F.one_hot(label, 1000).float(), label)
    batch = batch.pin_memory() if where.type == "cuda" else batch
    compile = compile and where.type == "cuda"
    steps = {
        "bare timm loop": bare_step(batch, where, autocast=False),
        "plain": our_step(batch, where, jigsaw=False, compile=compile),
        "jigsaw, γ = 0.5": our_step(batch, where, jigsaw=True, compile=compile),
    }
    if tuned_backend(where).fast_precision(where, training=True) == "bf16":
        steps["bare timm loop, autocast"] = bare_step(batch, where, autocast=True)
    with keeping_freed_memory():  # as in a real run. The bare loops gain from it too
        times = np.array([[seconds(step) for step in steps.values()] for _ in range(rounds + 1)])[
            1:
        ]
    typical = [median(column) for column in times.T]
    print(f"{hardware(where)}; batches of {size}\n")
    rows = [
        [name, f"{size / t:.2f}", f"{t / typical[1]:.2f}"]
        for name, t in zip(steps, typical, strict=True)
    ]
    if data:
        workers = min((os.cpu_count() or 1) - 1, 16) if where.type == "cuda" else 0
        rows.append([f"loader alone, {workers} workers", f"{loader_rate(data, workers):.0f}", "–"])
    print_table(["Step", "Images a second", "Time, of plain"], rows)


if __name__ == "__main__":
    main()
