"""Describe a run for its manifest, and find its folder."""

import json
import platform
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from robustvit import __version__
from robustvit.attacks.patch_fool import PatchFool
from robustvit.attacks.targeted import TowardGoal
from robustvit.data.checking import fingerprint
from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import is_placeholder, readable_name
from robustvit.engine.runner import Runner
from robustvit.engine.suite import CLEAN, Cell, Suite
from robustvit.evaluation.subject import overlap_notes
from robustvit.files import digest
from robustvit.models.attention import attends_to
from robustvit.results.manifest import CELL_IDENTITY, FORMAT_VERSION, MODEL_IDENTITY, Manifest
from robustvit.results.reuse import UNREADABLE_LIST, obstacle


def describe_run(
    images: ImageSet,
    available: int,
    targets: Sequence[Runner],
    surrogates: Sequence[Runner],
    suite: Suite,
    cells: Sequence[Cell],
    seed: int,
) -> Manifest:
    described = {CLEAN: _CLEAN_CELL} | {cell.id: _describe_cell(cell, suite) for cell in cells}
    libraries = {name: version(name) for name in ("torch", "timm", "pillow", "pyautoattack")}
    manifest = {
        "format_version": FORMAT_VERSION,
        "data": {
            "source": images.source,
            "split": images.split,
            "n": len(images),
            "available": available,
            "fingerprint": fingerprint(images),
            "unlabelled": not images.labelled,
        },
        "seed": seed,
        "precision": "fp32",
        "targets": {runner.model.name: _describe_model(runner, images) for runner in targets},
        "surrogates": {runner.model.name: _describe_model(runner, images) for runner in surrogates},
        "cells": described,
        "asked": {runner.model.name: list(described) for runner in targets},
        "groups": {},
        "notes": _notes(images, targets, surrogates, suite, cells),
        "versions": [
            {"robustvit": __version__, "python": platform.python_version(), **libraries}
            | {"device": targets[0].device.type}
        ],
    }
    return json.loads(json.dumps(manifest))  # as it will be read back, tuples as lists


_CLEAN_CELL: dict[str, Any] = {
    **{"attack": "none", "title": "Clean", "threat": "none", "figure": "robust", "parameters": {}},
    "targeted": False,
    **dict.fromkeys(("surrogate", "norm", "eps", "steps")),
}


def _describe_cell(cell: Cell, suite: Suite) -> dict[str, Any]:
    attack = cell.attack
    direct_figure = "distance" if attack.finds_smallest else "robust"
    threat = "white-box" if attack.uses_gradient else "query"
    return {
        "attack": attack.name,
        "title": attack.title,
        "threat": "transfer" if cell.surrogate else threat,
        "figure": suite.settings.transfer_figure if cell.surrogate else direct_figure,
        "targeted": isinstance(attack, TowardGoal),
        "parameters": asdict(attack),
        "surrogate": cell.surrogate,
        "norm": attack.norm,
        "eps": attack.bound,
        "steps": attack.effort,
    }


def _describe_model(runner: Runner, images: ImageSet) -> dict[str, Any]:
    model = runner.model
    known = runner.labels(images)
    labels = list(range(len(runner.classes))) if known is None else known.tolist()
    kept = None if runner.kept is None else runner.kept.tolist()
    return {
        "description": model.description,
        "weights": model.weights_hash(),
        "signature": runner.probe.signature,
        "preprocessing": asdict(model.preprocessing),
        "input": str(model.preprocessing),
        "classes": len(runner.classes),
        "kept": kept,
        "output_of": dict(zip(images.labels, labels, strict=True))
        if images.labelled
        else {"": None},
        "labels": digest(labels, kept) if kept else digest(labels),
        "class_names": {at: readable_name(runner.classes[at]) for at in sorted(set(labels))},
        "probe": {
            "draws": runner.probe.draws,
            "ending": runner.probe.ending,
            "logit_range": runner.probe.logit_range,
        },
    }


def _notes(
    images: ImageSet,
    targets: Sequence[Runner],
    surrogates: Sequence[Runner],
    suite: Suite,
    cells: Sequence[Cell],
) -> list[str]:
    notes = [*images.notes, suite.settings.note]
    for runner in (*targets, *surrogates):
        notes += model_notes(runner, images)
    for runner in targets:
        notes += overlap_notes(images, runner.model)
    for attack, runner in product((cell.attack for cell in cells), targets):
        if isinstance(attack, PatchFool):
            patch = attack.patch_of(runner.model.preprocessing.size)
            has_attention = runner.profile.is_stock and attends_to(runner.model.network, patch)
            how = "by its attention" if has_attention else "by the gradient, for want of attention"
            size = f"{patch[0]}×{patch[1]} pixels"
            notes.append(f"Patch-Fool rewrote {size} for {runner.model.name}, chosen {how}.")
    for cell in cells:
        if caveat := cell.attack.caveat(len(targets[0].classes)):
            notes.append(f"{cell.attack.title}: {caveat}.")
    return list(dict.fromkeys(filter(None, notes)))


def model_notes(runner: Runner, images: ImageSet) -> list[str]:
    name, model = runner.model.name, runner.model
    notes = [*model.notes, *_restriction_notes(runner, images)]
    by_name = not images.numbered and not all(map(str.isdecimal, images.classes))
    if is_placeholder(runner.all_classes) and by_name and images.labelled:
        notes.append(f"{name} has no class names, so the classes were numbered in sorted order.")
    if hasattr(model.network, "pretrained_cfg") and model.preprocessing.std == (1.0,):
        notes.append(f"{name} is a timm network that was given [0,1] pixels, not normalised.")
    return notes


def _restriction_notes(runner: Runner, images: ImageSet) -> list[str]:
    name, outputs = runner.model.name, len(runner.all_classes)
    if runner.kept is not None:
        return [f"On {images.source}, {len(runner.classes)} of {name}'s {outputs} classes compete."]
    if (len(images.classes), outputs) == (200, 1000):
        return [
            f"All 1,000 classes compete on the 200 of {images.source}. Published ImageNet-A and -R "
            "figures restrict them, as --restrict-classes does."
        ]
    return []


def identity(manifest: Manifest, models: Sequence[str], cells: Sequence[str]) -> str:
    """A hash of all that decides these models' outcomes in these cells."""
    described = manifest["surrogates"] | manifest["targets"]
    return digest(
        [manifest["data"]["fingerprint"], manifest["seed"], manifest["precision"]],
        {name: [described[name][key] for key in MODEL_IDENTITY] for name in models},
        {name: [manifest["cells"][name][key] for key in CELL_IDENTITY] for name in cells},
    )


def stopped_siblings(folder: Path, manifest: Manifest) -> list[Path]:
    """The default folders of this same command from before its unreadable images were mended."""
    title = folder.name.rpartition("-")[0]
    marked = (path.parent for path in folder.parent.glob(f"{title}-*/{UNREADABLE_LIST}"))
    return [other for other in marked if other != folder and not obstacle(other, manifest)]


def default_folder(suite: Suite, manifest: Manifest, reusable: bool) -> Path:
    """The same command finds the same folder, and any other command another one."""
    title = re.sub(r"[^\w.+-]+", "_", f"{suite.name}-{'+'.join(manifest['targets'])}")[:80]
    if not reusable:
        return Path("reports") / f"{title}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    models = [*manifest["targets"], *manifest["surrogates"]]
    return Path("reports") / f"{title}-{identity(manifest, models, list(manifest['cells']))[:8]}"
