"""Time robustvit and its peers in turn, on the same model and photographs.

    python benchmarks/versus_peers.py --data nips2017

Each contender runs in a fresh process. Its time includes decoding, and leaves out imports and
loading the weights. Ours runs with its default options and an empty cache. Where the device has
a faster reduced precision, each peer also runs under autocast.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from unittest.mock import patch

import click
import numpy as np
import torch
from common import Counted, hardware, print_table, seconds
from peers import PEERS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import robustvit
from robustvit.analysis.summary import Summary
from robustvit.backends.base import DTYPES
from robustvit.backends.choice import choose_device, tuned_backend
from robustvit.backends.onednn import Convolution, Window
from robustvit.data.image_set import ImageSet
from robustvit.data.labels.classes import model_labels
from robustvit.data.source import DataSource
from robustvit.data.stream import load_pixels
from robustvit.errors import first_line
from robustvit.evaluation import evaluate
from robustvit.evaluation.execute.evaluator import Evaluator
from robustvit.evaluation.execute.reports import run_and_report
from robustvit.evaluation.plan.cells import Cell, read_suites
from robustvit.models.classifier import Classifier
from robustvit.models.loading import load_all
from robustvit.models.shortcuts import shortcut
from robustvit.utils.devices import measuring_on

SUITES = list(PEERS)
# Photographs for each suite, chosen so that the whole benchmark stays short.
PHOTOGRAPHS = {"cpu": (32, 32, 32, 32), "cuda": (128, 128, 128, 128)}
# It takes a stream to keep a GPU busy, so there the photographs are repeated. The peers take longer
# for an image, and get two full batches. Times are compared for one image.
STREAM_LENGTHS, PEER_STREAM_LENGTH = (8192, 8192, 1024, 1024), 512
BATCH_SIZES = {"cpu": (2, 4, 8, 16), "cuda": (256,)}


@dataclass(frozen=True)
class Setup:
    data: str
    models: tuple[str, ...]  # the target, then the surrogates
    device: torch.device
    suite: str = ""
    photographs: int = 0

    def load(self) -> list[Classifier]:
        return [m.requires_grad_(False).to(self.device) for m in load_all(self.models, {})]

    def warmed_up(self) -> list[Classifier]:
        """So that nobody is timed while the device starts."""
        models = self.load()
        for model in models:
            x = torch.rand(2, 3, *model.preprocessing.size, device=self.device, requires_grad=True)
            torch.autograd.grad(model(x).sum(), x)
        return models

    def images(self, length: int = 0) -> ImageSet:
        chosen = DataSource(self.data).open().sample(self.photographs, seed=0)
        if length <= len(chosen):
            return chosen
        repeated = chosen.subset(np.arange(length) % len(chosen))
        return replace(repeated, names=[f"{at}-{name}" for at, name in enumerate(repeated.names)])

    def cells(self, models: list[Classifier]) -> list[Cell]:
        return read_suites([self.suite]).cells([model.name for model in models[1:]])


@dataclass(frozen=True)
class Timing:
    seconds: float
    images: int
    passes: dict[str, tuple[int, int]]  # for each model: forward, and of those with a gradient
    accuracy: dict[str, float]
    peak_bytes: int
    needed: dict[str, tuple[int, int]] | None = None
    # For transfer: another target, once the cache holds the crafted images.
    second_seconds: float | None = None

    def per_image(self, total: float) -> float:
        return total / self.images


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fast_dtype(device: torch.device) -> torch.dtype:
    return DTYPES[tuned_backend(device).fast_precision(device)]


def best_rate(setup: Setup) -> float:
    """FLOPs a second of the device's fastest large matrix product."""
    dtype, side = fast_dtype(setup.device), 8192 if setup.device.type == "cuda" else 1536
    left, right = torch.randn(2, side, side, device=setup.device, dtype=dtype)
    products = [lambda: left @ right, lambda: left @ right.T]
    if setup.device.type == "cpu":
        packed = Convolution(right[:, :, None, None], None, Window(), dtype)
        products.append(lambda: packed.forward(left.T[None, :, :, None]))
    return 2 * side**3 / min(seconds(product) for product in products * 8)


def needed_flops(setup: Setup) -> dict[str, tuple[int, int]]:
    """For each model and one image: a forward pass, and a backward pass to the input."""
    found = {}
    for model in setup.load():
        x = torch.rand(1, 3, *model.preprocessing.size, device=setup.device, requires_grad=True)
        network = shortcut(model.network)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            logits = network(x)
            forward = counter.get_total_flops()
            logits.sum().backward()
        found[model.name] = (forward, counter.get_total_flops() - forward)
    return found


def bare_passes(setup: Setup) -> dict[tuple[str, bool], tuple[float, int]]:
    """For each model, without and with a gradient: the best time for a pass, and its batch."""
    best = {}
    for model in setup.load():
        bare = Counted(model)
        for gradient in (False, True):
            times = []
            for size in BATCH_SIZES[setup.device.type]:
                x = torch.rand(size, 3, *model.preprocessing.size, device=setup.device)

                def one_pass(
                    x: Tensor = x, gradient: bool = gradient, bare: Counted = bare
                ) -> None:
                    logits = bare(x.requires_grad_(gradient))
                    if gradient:
                        torch.autograd.grad(logits.sum(), x)

                times.append((min(seconds(one_pass) for _ in range(3)) / size, size))
            best[model.name, gradient] = min(times)
    return best


def time_ours(setup: Setup, length: int, compile: bool | None) -> Timing:
    models, images, runs = setup.warmed_up(), setup.images(length), []

    def execute(run, progress):  # lets us see the run's pass counts
        runs.extend([run, run_and_report(run, progress)])
        return runs[-1]

    surrogates = models[1:] if setup.suite == "blackbox-transfer" else []
    second = None
    with tempfile.TemporaryDirectory() as out, patch.object(evaluate, "run_and_report", execute):
        os.environ["ROBUSTVIT_CACHE"] = out
        options = {"surrogates": surrogates, "device": setup.device, "compile": compile}

        def attack(folder: str) -> None:
            robustvit.evaluate(models[0], images, setup.suite, out=f"{out}/{folder}", **options)

        took = seconds(lambda: attack("first"))
        if surrogates:
            for weight in models[0].parameters():  # as a little more training would
                weight.mul_(1 + 1e-3 * torch.randn_like(weight))
            second = seconds(lambda: attack("second"))
    run, summary = runs[:2]
    passes = {m.name: (m.forward_passes, m.backward_passes) for m in run.models}
    accuracy = {row.cell: row.accuracy for row in summary.rows}
    needed = needed_passes(run, summary)
    passes = needed if setup.device.type == "cuda" else passes  # a replayed graph counts nothing
    return Timing(took, len(images), passes, accuracy, peak_bytes(setup.device), needed, second)


def needed_passes(run: Evaluator, summary: Summary) -> dict[str, tuple[int, int]]:
    """By the recorded outcomes: no probe or check in fp32, and no last point's gradient."""
    counts = {model.name: np.array([summary.n, 0]) for model in run.models}
    for job in run.backlog.jobs:
        target, source = job.targets[0].name, counts[job.source.name]
        verdicts = max(
            (summary.verdicts[target, c.id] for c in job.cells), key=lambda v: v.passes.sum()
        )
        source[0] += verdicts.passes.sum()
        if job.attack.uses_gradient:
            is_transfer = job.is_transfer
            ends = summary.n if is_transfer else verdicts.clean_correct.sum()
            source[1] += verdicts.passes.sum() - ends * (
                not (is_transfer and job.attack.returns_last)
            )
            counts[target][0] += summary.n * is_transfer
    for name in {job.source.name for job in run.backlog.jobs if job.starts_clean}:
        counts[name][1] += summary.n
    return {name: (int(forward), int(gradient)) for name, (forward, gradient) in counts.items()}


def time_peer(setup: Setup, name: str, bare: dict, autocast: bool) -> Timing:
    torch.manual_seed(0)
    loaded = setup.warmed_up()
    images = setup.images(PEER_STREAM_LENGTH if setup.device.type == "cuda" else 0)
    dtype = fast_dtype(setup.device) if autocast else None
    models = {model.name: Counted(model, dtype).eval() for model in loaded}
    target, accuracy = loaded[0], {}
    crafts = {
        cell: PEERS[setup.suite][name](models[cell.surrogate or target.name], cell.attack)
        for cell in setup.cells(loaded)
    }

    def attack_all() -> None:
        x = load_pixels(images, np.arange(len(images)), target.preprocessing).to(setup.device)
        y = torch.from_numpy(model_labels(images, target.classes, target.name)).to(setup.device)

        def right(images: Tensor) -> Tensor:
            parts = images.detach().split(bare[target.name, False][1])
            return torch.cat([models[target.name](part).argmax(1) for part in parts]) == y

        clean = right(x)
        accuracy["clean"] = 100 * clean.float().mean().item()
        for cell, craft in crafts.items():
            size = bare[cell.surrogate or target.name, cell.attack.uses_gradient][1]
            crafted = torch.cat(
                [craft(*pair) for pair in zip(x.split(size), y.split(size), strict=True)]
            )
            accuracy[cell.id] = 100 * (clean & right(crafted)).float().mean().item()

    took = seconds(attack_all)
    passes = {key: (model.passes[0], model.passes[1]) for key, model in models.items()}
    return Timing(took, len(images), passes, accuracy, peak_bytes(setup.device))


def _on_its_device(function, setup: Setup, *arguments):
    with measuring_on(setup.device):  # everyone gets the same fp32 and the same attention kernels
        return function(setup, *arguments)


def in_a_fresh_process(function, *arguments):
    # The server has the libraries imported, and has never touched a GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_on_its_device, function, *arguments).result()


def report(suite: str, timings: dict[str, Timing], flops: dict, rate: float) -> list[object]:
    ours = timings["robustvit"]
    print(f"### {suite}\n")
    rows = [
        [
            name,
            timing.images,
            f"{timing.seconds:.1f}",
            *(
                f"{timing.per_image(sum(p[at] for p in timing.passes.values())):.1f}"
                for at in (0, 1)
            ),
            f"{timing.peak_bytes / 2**20:.0f}",
            f"{timing.per_image(timing.seconds) / ours.per_image(ours.seconds):.2f}",
        ]
        for name, timing in timings.items()
    ]
    header = [
        "Contender",
        "Images",
        "Seconds",
        "Forward passes an image",
        "With a gradient",
        "Peak MiB",
        "Times ours",
    ]
    print_table(header, rows)
    accuracies = [
        [cell, *(f"{t.accuracy[cell]:.1f}" for t in timings.values())] for cell in ours.accuracy
    ]
    print_table(["Accuracy", *timings], accuracies)
    needed = sum(np.dot(passes, flops[name]) for name, passes in (ours.needed or {}).items())
    plain, autocast = (
        min((float(row[-1]) for row in rows[1:] if ("autocast" in row[0]) == wanted), default="–")
        for wanted in (False, True)
    )
    second = f"{ours.seconds / ours.second_seconds:.1f}" if ours.second_seconds else "–"
    return [suite, plain, autocast, second, f"{100 * needed / rate / ours.seconds:.0f}%"]


@click.command(help=__doc__)
@click.option("--data", required=True, help="Photographs with ImageNet labels.")
@click.option("--target", default="deit-small", help="A name, or local weights as FILE::arch=NAME.")
@click.option("--surrogate", "surrogates", multiple=True, default=["vit-small", "resnet50"])
@click.option("--suite", "suites", multiple=True, type=click.Choice(SUITES), default=SUITES)
@click.option("--photographs", type=int, help="For every suite.")
@click.option("--alone", is_flag=True, help="Leave the peers out, to afford more photographs.")
@click.option("--peer", "peers", multiple=True, help="Only this one.  [default: all]")
@click.option("--runs", default=1, help="Repeat each suite, to see the spread.")
@click.option("--device")
@click.option("--compile", is_flag=True, help="Compile ours, on the clock, for 8 times the stream.")
@click.option("--minutes", default=np.inf, help="Start nothing new after this long.")
def main(
    data, target, surrogates, suites, photographs, alone, peers, runs, device, compile, minutes
) -> None:
    where, deadline = choose_device(device), time.monotonic() + 60 * minutes
    models = (target, *(surrogates if "blackbox-transfer" in suites else ()))
    base = Setup(data, models, where)
    bare, flops, rate = (
        in_a_fresh_process(f, base) for f in (bare_passes, needed_flops, best_rate)
    )
    dtype = fast_dtype(where)
    print(f"{hardware(where)}; at best {rate / 1e9:,.0f} GFLOP/s, in {dtype}\n")
    rates = [
        [name, gradient, f"{1 / each:.1f}", size] for (name, gradient), (each, size) in bare.items()
    ]
    print_table(["Bare model", "Gradient", "Passes a second", "Best batch"], rates)

    summary = []
    for suite in suites * runs:
        at = SUITES.index(suite)
        needed = models if suite == "blackbox-transfer" else models[:1]
        count = photographs or PHOTOGRAPHS[where.type][at]
        setup = replace(base, models=needed, suite=suite, photographs=count)
        length = STREAM_LENGTHS[at] * (8 if compile else 1) if where.type == "cuda" else 0
        turns = {"robustvit": (time_ours, setup, length, compile or None)}
        for name in () if alone else [name for name in PEERS[suite] if name in (peers or [name])]:
            if not all(map(find_spec, name.split("+"))):
                print(f"{name} is not installed, and is left out.\n")
                continue
            turns[name] = (time_peer, setup, name, bare, False)
            if dtype != torch.float32:
                turns[f"{name}, autocast"] = (time_peer, setup, name, bare, True)
        timings = {}
        for name, turn in turns.items():
            if time.monotonic() > deadline:
                print(f"Out of time: {name} was not run on {suite}.\n")
            else:
                try:
                    timings[name] = in_a_fresh_process(*turn)
                    click.echo(f"{suite}: {name} took {timings[name].seconds:.1f} s", err=True)
                except RuntimeError as error:  # such as a peer that runs out of memory
                    print(f"{name} failed on {suite}: {first_line(error)}\n")
        if "robustvit" in timings:
            summary.append(report(suite, timings, flops, rate))
    header = ["Suite", "Times the fastest peer", "Under autocast", "Second checkpoint"]
    print_table([*header, "Share of the limit"], summary)


if __name__ == "__main__":
    main()
