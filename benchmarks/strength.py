"""Are the attacks as strong as their references?

python benchmarks/strength.py autoattack --target hardened.pt --eps 4/255
python benchmarks/strength.py smallest --data nips2017
"""

import tempfile

import click
import numpy as np
import torch
from common import hardware, print_table, seconds

import robustvit
from robustvit.data.label_spaces import model_labels
from robustvit.data.sources import Source
from robustvit.data.stream import load_pixels
from robustvit.devices import choose_device, measuring_on
from robustvit.evaluation.subject import choose_images
from robustvit.settings import PixelDistance, convert


def problem(target: str, data: str | None, limit: int, split: str | None = None):
    device = choose_device(None)
    model = robustvit.load(target).requires_grad_(False).to(device)
    images = choose_images(Source(data), split, [model]).sample(limit, seed=0)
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


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--target", required=True, help="An adversarially trained model.")
@click.option("--data", help="[default: its own test images]")
@click.option("--eps", default="4/255")
@click.option("--limit", default=500)
@click.option("--split")
def autoattack(target: str, data: str | None, eps: str, limit: int, split: str | None) -> None:
    """Our `autoattack` and `fast` suites against pyautoattack."""
    import pyautoattack

    model, images, x, y = problem(target, data, limit, split)
    official = pyautoattack.AutoAttack(
        model, eps=convert(eps, PixelDistance, "--eps"), seed=0, device=x.device
    )
    crafted = []
    with measuring_on(x.device):
        peer_took = seconds(lambda: crafted.append(official.run_standard_evaluation(x, y)[0]))
        robust = (model(crafted[0]).argmax(1) == y).cpu().numpy()
    rows = [["pyautoattack", f"{100 * robust.mean():.1f}", "–", "–", f"{peer_took:.1f}", "1"]]
    for suite in ("autoattack", "fast"):
        summary, took = ours(model, images, suite, eps=eps)
        left = summary.shown(model.name, summary.rows[1].cell)
        counts = ((left & ~robust).sum(), (robust & ~left).sum())
        rows.append(
            [suite, f"{100 * left.mean():.1f}", *counts, f"{took:.1f}", f"{peer_took / took:.1f}"]
        )
    print(f"Clean accuracy {summary.rows[0].accuracy:.1f}%; budget {eps}\n")
    print_table(["Attack", "Accuracy", "Missed", "Found besides", "Seconds", "Times as fast"], rows)


@main.command()
@click.option("--target", default="deit-tiny")
@click.option("--data", required=True)
@click.option("--limit", default=16)
def smallest(target: str, data: str, limit: int) -> None:
    """Our `curve` suite against Foolbox's FMN, both with 100 gradient passes an image."""
    import foolbox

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
