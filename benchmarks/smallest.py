"""Our `curve` suite against Foolbox's FMN, both with 100 gradient passes an image.

python benchmarks/smallest.py --data nips2017
"""

import tempfile

import click
import foolbox
import numpy as np
import torch
from common import hardware, print_table, seconds

import robustvit
from robustvit.backends.choice import choose_device
from robustvit.data.labels.classes import model_labels
from robustvit.data.source import DataSource
from robustvit.data.stream import load_pixels
from robustvit.evaluation.prepare.images import available_images


def problem(target: str, data: str | None, limit: int, split: str | None = None):
    device = choose_device(None)
    model = robustvit.load(target).requires_grad_(False).to(device)
    images = available_images(DataSource(data), split, [model]).sample(limit, seed=0)
    x = load_pixels(images, np.arange(len(images)), model.preprocessing).to(device)
    y = torch.from_numpy(model_labels(images, model.classes, target)).to(device)
    print(
        f"{hardware(device)}; {target}, {len(images)} images of {images.source} ({images.split})\n"
    )
    return model, images, x, y


def ours(model, images, suite: str, **options):
    summaries = []
    with tempfile.TemporaryDirectory() as out:
        options |= {"out": out, "split": "all"}  # the images are already chosen
        took = seconds(
            lambda: summaries.append(robustvit.evaluate(model, images, suite, **options))
        )
    return summaries[0], took


@click.command(help=__doc__)
@click.option("--target", default="deit-tiny")
@click.option("--data", required=True)
@click.option("--limit", default=16)
def main(target: str, data: str, limit: int) -> None:
    model, images, x, y = problem(target, data, limit)
    summary, _ = ours(model, images, "curve")
    right, rows = model(x).argmax(1) == y, []
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
    for norm, peer in (
        ("linf", foolbox.attacks.LInfFMNAttack),
        ("l2", foolbox.attacks.L2FMNAttack),
    ):
        crafted = peer(steps=100).run(wrapped, x[right], y[right])
        lengths = (crafted - x[right]).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)
        theirs = lengths.where(model(crafted).argmax(1) != y[right], torch.inf).cpu().numpy()
        found = summary.shown(model.name, f"smallest-{norm}")[right.cpu().numpy()]
        medians = (f"{np.median(v) * (255 if norm == 'linf' else 1):.4f}" for v in (found, theirs))
        rows.append(
            [
                "L∞, in 255ths" if norm == "linf" else "L2",
                *medians,
                f"{(found < theirs).sum()} of {len(found)}",
            ]
        )
    print_table(["Norm", "Our median", "FMN's median", "Ours is smaller on"], rows)


if __name__ == "__main__":
    main()
