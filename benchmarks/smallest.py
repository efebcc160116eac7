"""Our smallest perturbations against adversarial-library's, on images that the model gets right.

pip install --no-deps adv-lib
python benchmarks/smallest.py --target zoo:cifar_resnet4b --data cifar10-test-lossless.parquet
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import click
import numpy as np
import torch
from common import hardware, print_table, seconds
from torch.utils.data import TensorDataset

import robustvit
from robustvit.backends.choice import choose_device

PASSES = 100
ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1, "l0": 0}


def peers(norm: str, widest: float) -> dict:
    """Its attacks for that norm, with settings that suit 100 passes."""
    sys.modules["visdom"] = MagicMock()  # it only draws the library's progress
    from adv_lib.attacks import alma, ddn, fmn, pdpgd, sigma_zero
    from adv_lib.attacks.auto_pgd import minimal_apgd

    p, alma = ORDERS[norm], partial(alma, num_steps=PASSES, α=0.5)
    bisecting = partial(minimal_apgd, norm=p, max_eps=widest, binary_search_steps=9, n_iter=10)
    return {
        "FMN": partial(fmn, norm=p, steps=PASSES, α_init=10 if norm == "linf" else 1),
        "PDPGD": partial(pdpgd, norm=p, num_steps=PASSES),
    } | {
        "linf": {"APGD": bisecting},
        "l2": {"ALMA": partial(alma, init_lr_distance=0.1), "DDN": partial(ddn, levels=None)},
        "l1": {"ALMA": partial(alma, distance="l1", init_lr_distance=0.5)},
        "l0": {"σ-zero": partial(sigma_zero, num_steps=PASSES)},
    }[norm]


def theirs(attack, model, x, y, norm: str) -> tuple[float, float]:
    """The median distance, and the seconds."""
    found = []
    took = seconds(lambda: found.append(attack(model, x, y)))
    lengths = (found[0] - x).flatten(1).norm(ORDERS[norm], dim=1)
    return np.median(lengths.where(model(found[0]).argmax(1) != y, torch.inf).cpu()), took


def ours(model, x, y, norm: str, steps: int) -> tuple[float, float]:
    """A whole run, with its checks and its reports."""
    runs, name = [], "smallest" if norm == "linf" else f"smallest-{norm}"
    with tempfile.TemporaryDirectory() as out:
        suite = Path(out, "suite.yaml")
        suite.write_text(f"cells: [{{id: smallest, attack: {name}, steps: {steps}}}]")
        run = partial(robustvit.evaluate, model, TensorDataset(x, y), suite, out=Path(out, "run"))
        took = seconds(lambda: runs.append(run()))
    return np.median(runs[0].shown(model.name, "smallest")), took


@click.command(help=__doc__)
@click.option("--target", default="deit-tiny")
@click.option("--data", required=True)
@click.option("--limit", default=200)
@click.option("--short", default=35, help="The passes of our second, shorter run.")
def main(target: str, data: str, limit: int, short: int) -> None:
    device = choose_device(None)
    model = robustvit.load(target).requires_grad_(False).to(device)
    x, y = (each.to(device) for each in robustvit.load_images(data, model, limit=5 * limit))
    right = (model(x).argmax(1) == y).nonzero()[:limit, 0]
    x, y, rows = x[right], y[right], []
    print(f"{hardware(device)}; {target}, {len(x)} images of {data}\n")
    point = x.clone().requires_grad_()
    bare = min(seconds(lambda: model(point).sum().backward()) for _ in range(10))
    print(f"{PASSES} bare gradient passes take {PASSES * bare:.1f} s.\n")
    ours(model, x[:2], y[:2], "l2", 4)  # for the imports
    for norm in ORDERS:
        attacks = peers(norm, widest=0.5 if x.shape[1] == 1 else 0.25)
        found = {name: theirs(attack, model, x, y, norm) for name, attack in attacks.items()}
        best = min(found, key=found.get)
        results = (found[best], *(ours(model, x, y, norm, steps) for steps in (PASSES, short)))
        rows.append([norm, best, *(f"{median:.4g} in {took:.1f} s" for median, took in results)])
    print_table(["Norm", "Their best", "Its median", "Ours", f"Ours, {short} passes"], rows, 2)


if __name__ == "__main__":
    main()
