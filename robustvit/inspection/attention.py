"""The paper's Figure 2: where the class token looks in the last block, clean and attacked."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.randomness import key_of
from robustvit.data.checking import checked
from robustvit.data.decoding import shape_of
from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import readable_name
from robustvit.data.sources import Source
from robustvit.devices import choose_device, measuring_on, private_generators
from robustvit.engine.borrowing import borrowed
from robustvit.engine.rows import FAULTS, clean_pass, regrouped
from robustvit.engine.runner import Runner
from robustvit.engine.search import search
from robustvit.engine.suite import Cell, read_suites
from robustvit.errors import RobustvitError, suggestion
from robustvit.evaluation.subject import choose_images
from robustvit.files import replacing
from robustvit.models.attention import class_attention, has_class_attention
from robustvit.models.classifier import Classifier
from robustvit.models.description import describe
from robustvit.models.loading import Model, load_all
from robustvit.report.sheet import Panel, check_count, draw_sheet
from robustvit.settings import convert, several

log = logging.getLogger(__name__)
DIRECT_SUITES = ("whitebox", "blackbox-query", "fast", "autoattack", "patch")
# Attention grows with the square of the number of patches.
MOST_PATCHES = 64 * 64


@dataclass(frozen=True)
class View:
    """What one target makes of the images, either clean or attacked."""

    target: str
    state: str
    pixels: np.ndarray
    maps: np.ndarray  # images × maps × rows × columns
    captions: list[str]


def inspect_attention(
    model: Model | Sequence[Model],
    data: Any = None,
    *,
    out: str | Path = "reports/attention",
    heads: str = "joined",
    colours: str = "log",
    attack: str | None = None,
    suite: str | Path | None = None,
    eps: str | float | None = None,
    resolution: int | None = None,
    split: str | None = None,
    limit: int = 8,
    skip_unreadable: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    **description: Any,
) -> list[View]:
    """Write attention.png and attention.npz. The keywords are the command's options."""
    heads = convert(heads, Literal["joined", "averaged", "apart"], "--heads")
    colours = convert(colours, Literal["log", "linear"], "--colours")
    check_count(limit, "--limit")
    cell, where = _named_cell(attack, suite, eps), choose_device(device)
    loaded = load_all(several(model), describe(description))
    targets = [_at_resolution(target, resolution) for target in loaded]
    available = choose_images(Source(data, reads_labels=False), split, targets, needs_labels=False)
    images = checked(available.sample(limit, seed), skip_unreadable)
    for note in images.notes:
        log.info("%s", note)

    first, views = targets[0].preprocessing, []
    # All targets get the first one's crop, so that their maps lie over the same picture.
    crop = {"crop_pct": first.crop_pct, "crop_mode": first.crop_mode}
    with private_generators(seed, where), measuring_on(where):
        for target in (target.variant(crop) for target in targets):
            log.info("%s", target.account)
            x = _pixels(images, target, targets).to(where)
            with borrowed(target, where):
                views += _views(Runner(target, where), x, images, cell, heads, seed)
    _save(Path(out), views, images.names, heads, colours)
    return views


def _pixels(images: ImageSet, target: Classifier, everyone: Sequence[Classifier]) -> Tensor:
    """An image that has one target's input size is not cropped for it, and so not for any."""
    sizes, rows = {other.preprocessing.size for other in everyone}, []
    for at, name in enumerate(images.names):
        raw, shape = images.read(at), target.preprocessing
        is_whole = shape_of(raw, name)[1:] in sizes
        rows.append((replace(shape, crop_pct=1.0) if is_whole else shape).pixels(raw, name))
    return torch.stack(rows)


def _named_cell(name: str | None, suite: str | Path | None, eps: str | float | None) -> Cell | None:
    if name is None:
        if suite or eps is not None:
            raise RobustvitError("--suite and --eps would have no effect without --attack")
        return None
    suites = [suite] if suite else DIRECT_SUITES
    if not (cells := read_suites(suites).direct):
        raise RobustvitError(f"{suite} has no white-box or query attack")
    found = [c for c in cells if c.id == name] or [c for c in cells if c.attack.name == name]
    if not found:
        names = dict.fromkeys([c.attack.name for c in cells] + [c.id for c in cells])
        raise RobustvitError(f"--attack {name} is unknown; {suggestion(name, names)}")
    if eps is None:
        return found[-1]
    if (usual := found[-1].attack).bound is None:
        raise RobustvitError(f"--eps changes nothing: {name} has no budget")
    rebudgeted = read_suites(suites, [eps]).direct
    return next(
        c for c in rebudgeted if (c.attack.name, c.attack.effort) == (usual.name, usual.effort)
    )


def _at_resolution(target: Classifier, side: int | None) -> Classifier:
    network: Any = target.network
    if not has_class_attention(network):
        raise RobustvitError(
            f"{target.name} is a {type(network).__name__}; attention maps need a ViT or DeiT "
            "with a class token"
        )
    if side is None:
        return target
    patch = network.patch_embed.patch_size
    side = convert(side, int, "--resolution")
    if side < 1 or any(side % step for step in patch):
        raise RobustvitError(
            f"--resolution must be a multiple of {target.name}'s patch, {patch[0]}"
        )
    if side * side > MOST_PATCHES * patch[0] * patch[1]:
        raise RobustvitError(f"--resolution {side} is over the limit of {MOST_PATCHES:,} patches")
    network = copy.deepcopy(network)
    network.set_input_size((side, side))  # resizes the positions bicubically, as DINO does
    return target.variant({"size": side}, network=network)


def _views(
    runner: Runner, x: Tensor, images: ImageSet, cell: Cell | None, heads: str, seed: int
) -> list[View]:
    model = runner.model

    def view(state: str, pixels: Tensor, remarks: Sequence[str]) -> View:
        with torch.no_grad():
            parts = model.normalize(pixels).split(runner.batch_size)
            maps = torch.cat([class_attention(model.network, p, heads == "joined") for p in parts])
        maps = maps.mean(1, keepdim=True) if heads == "averaged" else maps
        chances, classes = runner.verdicts(pixels).softmax(1).max(1)
        captions = [
            f"{readable_name(runner.classes[at])}, {chance:.0%}{remark}"
            for at, chance, remark in zip(classes.tolist(), chances.tolist(), remarks, strict=True)
        ]
        return View(model.name, state, pixels.cpu().numpy(), maps.cpu().numpy(), captions)

    views = [view("clean", x, [""] * len(x))]
    if cell:
        key = torch.tensor([key_of(seed, name) for name in images.names], device=x.device)
        rows = clean_pass(runner, x, None, key, cell.attack.starts_clean)
        # As for transfer, the attack runs to its end instead of stopping at the first mistake.
        (found,) = regrouped(search(cell.attack, runner, rows, transfer=True), len(x))
        found = found[found.row.argsort()]
        unchanged = (found.image == x).flatten(1).all(1).tolist()
        remarks = [
            f" ({FAULTS[fault]})" if fault else " (no change found)" * same
            for fault, same in zip(found.fault.tolist(), unchanged, strict=True)
        ]
        views.append(view(cell.id, found.image, remarks))
    return views


def _save(out: Path, views: list[View], names: Sequence[str], heads: str, colours: str) -> None:
    drawn = (
        [replace(view, maps=_logarithm(view.maps)) for view in views] if colours == "log" else views
    )
    titles, rows = (_by_head if heads == "apart" else _side_by_side)(drawn, names)
    scale = "logarithmic, from its median" if colours == "log" else "linear, from its minimum"
    legend = (
        f"Class-token attention in the last block, heads {heads}. "
        f"Each map's scale is {scale} (black) to its maximum (yellow)."
    )
    draw_sheet(out / "attention.png", titles, rows, legend)
    arrays: dict[str, Any] = {f"maps_{at}": view.maps for at, view in enumerate(views)}
    arrays |= {"targets": [v.target for v in views], "states": [v.state for v in views]}
    with replacing(out / "attention.npz") as stream:
        np.savez_compressed(stream, images=np.array(names), **arrays)


def _logarithm(maps: np.ndarray) -> np.ndarray:
    """A few background patches take most of the attention, and would leave the object black."""
    floor = np.median(maps, axis=(2, 3), keepdims=True)
    return np.log(maps.clip(min=floor.clip(min=1e-30)))


def _side_by_side(views: list[View], names: Sequence[str]) -> tuple[list[str], list[list[Panel]]]:
    columns = [("Image", [Panel(x, name) for x, name in zip(views[0].pixels, names, strict=True)])]
    for view in views:
        title = view.target
        if view.state != "clean":
            columns.append((f"{view.state} on {view.target}", list(map(Panel, view.pixels))))
            title += ", attacked"
        columns.append((title, list(map(Panel, view.maps[:, 0], view.captions))))
    titles, panels = zip(*columns, strict=True)
    return list(titles), [list(row) for row in zip(*panels, strict=True)]


def _by_head(views: list[View], names: Sequence[str]) -> tuple[list[str], list[list[Panel]]]:
    rows = []
    for at in range(len(names)):
        for view in views:
            caption = f"{view.target}, {view.state}: {view.captions[at]}"
            rows.append([Panel(view.pixels[at], caption), *map(Panel, view.maps[at])])
    return ["Image", *(f"Head {head}" for head in range(1, max(map(len, rows))))], rows
