"""`segment attack` against plain PGD on the mean cross-entropy, with as many gradients.

python benchmarks/segment_attack.py --target segmenter.pt --split all
"""

import tempfile
import time

import click
import torch
import torch.nn.functional as F
from common import print_table

import robustvit
from robustvit.config.options import ImageOptions
from robustvit.segmentation.annotated import IGNORED
from robustvit.segmentation.metrics import mean_iou, pixel_counts
from robustvit.segmentation.setup import set_up
from robustvit.segmentation.windows import as_input, predict_input, sliding_logits


def pgd_counts(model, picture, truth, eps: float, steps: int):
    x = clean = as_input(model, picture)
    side, labels = model.preprocessing.size[0], torch.from_numpy(truth)[None, None].float()
    labels = F.interpolate(labels, clean.shape[1:], mode="nearest-exact")[0].long()
    for _ in range(steps):
        logits = sliding_logits(model, x := x.detach().requires_grad_(), side, side)
        F.cross_entropy(logits[None], labels, ignore_index=IGNORED).backward()
        x = (x + eps / 4 * x.grad.sign()).clamp(clean - eps, clean + eps).clamp(0, 1)
    predicted = predict_input(model, x.detach(), truth.shape, None)
    return pixel_counts(predicted, truth, len(model.classes))


@click.command(help=__doc__)
@click.option("--target", required=True)
@click.option("--split")
@click.option("--steps", default=100)
@click.option("--eps", multiple=True, default=[1, 4], type=float, help="In 255ths.")
def main(target: str, split: str | None, steps: int, eps: list[float]) -> None:
    setup, rows = set_up(target, None, None, ImageOptions(split=split), None), []
    model = setup.targets[0].eval().requires_grad_(False)
    examples = [setup.images.example(at) for at in range(len(setup.images))]
    for budget in eps:
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as out:
            options = {"split": split, "steps": steps, "out": out, "device": "cpu"}
            found = robustvit.attack_segmenters(target, eps=f"{budget:g}/255", **options)
        between, level = time.perf_counter(), list(found.scores)[-1]
        ours = (found.figure(model.name, each, level)[0] for each in ("pixel_accuracy", "mean_iou"))
        counts = sum(pgd_counts(model, *each, budget / 255, 3 * steps) for each in examples)
        theirs = (100 * counts[0].sum() / counts[2].sum(), mean_iou(counts))
        figures = (*ours, between - started, *theirs, time.perf_counter() - between)
        rows.append([level, *(f"{figure:.1f}" for figure in figures)])
    print_table(["Budget", "Pixel accuracy", "mIoU", "Seconds", "PGD's", "mIoU", "Seconds"], rows)


if __name__ == "__main__":
    main()
