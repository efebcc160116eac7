"""Describe a run for its manifest, and find its folder."""

import json
import platform
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import count, product
from pathlib import Path

from robustvit import __version__
from robustvit.attacks.foreign import Foreign
from robustvit.attacks.patch_fool import PatchFool
from robustvit.attacks.targeted import TowardGoal
from robustvit.data.checking import fingerprint
from robustvit.data.copies import repeats
from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import class_order, readable_name
from robustvit.engine.expectation import FRESH_DRAWS
from robustvit.engine.runner import Runner
from robustvit.engine.suite import CLEAN, Cell, Suite
from robustvit.evaluation.behaviour import AttackTrial, attack_trial, model_behaviour
from robustvit.evaluation.subject import overlap_notes
from robustvit.facts import listed
from robustvit.files import digest
from robustvit.imports import code_hash, import_object
from robustvit.models.attention import attends_to
from robustvit.reaching import reached_code
from robustvit.results.identity import conflict
from robustvit.results.manifest import (
    FILE_NAME,
    FORMAT_VERSION,
    CellRecord,
    GradientRecord,
    Manifest,
    ModelRecord,
    read_manifest,
)
from robustvit.results.reuse import UNREADABLE_LIST, obstacle

MODEL_IDENTITY = ("weights", "preprocessing", "labels")
CELL_IDENTITY = ("attack", "parameters", "surrogate", "figure")


def describe_run(
    images: ImageSet,
    available: int,
    targets: Sequence[Runner],
    surrogates: Sequence[Runner],
    suite: Suite,
    cells: Sequence[Cell],
    seed: int,
) -> Manifest:
    described = {CLEAN: _CLEAN_CELL} | {cell.id: _describe_cell(cell) for cell in cells}
    libraries = {name: version(name) for name in ("torch", "timm", "pillow", "pyautoattack")}
    # None stands for the targets.
    differentiated = {cell.surrogate for cell in cells if cell.attack.uses_gradient}
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "data": {
            "source": images.source,
            "split": images.split,
            "description": listed(images.facts),
            "n": len(images),
            "available": available,
            "fingerprint": fingerprint(images),
            "unlabelled": not images.labelled,
        },
        "seed": seed,
        "precision": "fp32",
        "targets": {
            r.model.name: _describe_model(r, images, None in differentiated) for r in targets
        },
        "surrogates": {
            r.model.name: _describe_model(r, images, r.model.name in differentiated)
            for r in surrogates
        },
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


_CLEAN_CELL = CellRecord(
    attack="none",
    version=1,
    title="Clean",
    threat="none",
    figure="robust",
    targeted=False,
    adaptive=False,
    parameters={},
    surrogate=None,
    norm=None,
    eps=None,
    steps=None,
    reach=None,
    behaviour={},
    code="",
    reached_code="",
)


def _describe_cell(cell: Cell) -> CellRecord:
    attack = cell.attack
    path = attack.path if isinstance(attack, Foreign) else ""
    kind = import_object(path) if path else type(attack)
    # One of ours is vouched for by its version.
    is_ours = kind.__module__.startswith("robustvit.")
    trial = AttackTrial({}) if is_ours else attack_trial(attack, cell.scores_result)
    reaches = [attack.walk[0] * attack.walk[1]] if attack.walk else []
    # The toy's pixels all have room for half the range.
    if (
        trial.is_whole
        and attack.norm == "linf"
        and trial.furthest < 0.8 * min(attack.bound or 0, 0.5)
    ):
        reaches.append(trial.furthest)
    return CellRecord(
        attack=attack.full_name,
        version=attack.version,
        title=attack.full_title,
        threat="transfer" if cell.surrogate else "white-box" if attack.uses_gradient else "query",
        figure="top1" if cell.shows_top1 else "distance" if cell.is_curve else "robust",
        targeted=isinstance(attack, TowardGoal),
        adaptive=attack.is_adaptive,
        parameters=attack.parameters,
        surrogate=cell.surrogate,
        norm=attack.norm,
        eps=attack.bound,
        steps=attack.effort,
        reach=min(reaches, default=None),
        behaviour=trial.behaviour,
        code=code_hash(path, [kind]),
        reached_code=reached_code([kind]),
    )


def _count_of_input_size(runner: Runner, images: ImageSet) -> int:
    assert images.shapes is not None
    return int((images.shapes[:, 1:] == runner.model.preprocessing.size).all(1).sum())


def input_text(runner: Runner, images: ImageSet) -> str:
    """What is done to these images for this model, with the origin of each setting."""
    model = runner.model
    facts = model.input_facts(_count_of_input_size(runner, images), len(images))
    if images.labelled:
        origin = model.origin("classes")
        facts.append(class_order(images, runner.all_classes, origin, model.trainer))
    return listed(facts)


def account(runner: Runner, images: ImageSet) -> str:
    return f"{runner.model.name}: {runner.model.description}; {input_text(runner, images)}."


def _describe_model(runner: Runner, images: ImageSet, gradients: bool) -> ModelRecord:
    model = runner.model
    known = runner.labels(images)
    labels = list(range(len(runner.classes))) if known is None else known.tolist()
    kept = None if runner.kept is None else runner.kept.tolist()
    weights = model.weights_hash(with_code=False)
    behaviour, scatter = model_behaviour(runner, images, gradients)
    return ModelRecord(
        description=model.description,
        weights=weights,
        weights_and_code=model.weights_hash() if model.code_hash else weights,
        reached_code=reached_code([model.network]) if model.code_hash else "",
        behaviour=behaviour,
        scatter=scatter,
        preprocessing=asdict(model.preprocessing),
        input=input_text(runner, images),
        classes=len(runner.classes),
        kept=kept,
        output_of=dict(zip(images.labels, labels, strict=True)) if images.labelled else {"": None},
        labels=digest(labels, kept) if kept else digest(labels),
        class_names={str(at): readable_name(runner.classes[at]) for at in sorted(set(labels))},
        probe={
            "draws": runner.probe.draws,
            "fresh_draws": FRESH_DRAWS if runner.is_random else 0,
            "ending": runner.probe.ending,
            "logit_range": runner.probe.logit_range,
            "drifted": False,
        },
        gradient=_describe_gradient(runner),
    )


def _describe_gradient(runner: Runner) -> GradientRecord:
    found, stand_in = runner.diagnosis, runner.stand_in and runner.stand_in.model
    return GradientRecord(
        checked=runner.is_diagnosed,
        fault=found.fault,
        ratio=found.ratio,
        labels_only=found.gives_labels_only,
        sources=list(found.sources),
        stand_in=f"{stand_in.name}, weights {stand_in.weights_hash()[:12]}" if stand_in else "",
    )


def _notes(
    images: ImageSet,
    targets: Sequence[Runner],
    surrogates: Sequence[Runner],
    suite: Suite,
    cells: Sequence[Cell],
) -> list[str]:
    notes = [*images.notes, suite.settings.note]
    if repeated := int(repeats(images).sum()):
        notes.append(
            f"{repeated:,} of the images are copies of others, so the intervals are too narrow."
        )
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
            notes.append(f"{cell.attack.full_title}: {caveat}.")
    return list(dict.fromkeys(filter(None, notes)))


def model_notes(runner: Runner, images: ImageSet) -> list[str]:
    name, model = runner.model.name, runner.model
    notes = [*model.notes, *_restriction_notes(runner, images)]
    is_spared = _count_of_input_size(runner, images) == len(images)
    if is_spared and model.origin("crop_pct") == "stated" and model.preprocessing.crop_pct != 1:
        notes.append(f"No crop was applied for {name}: the images already have its input size.")
    if model.hidden_parts:
        notes.append(f"{name} has parts that eval() does not reach. They ran in evaluation mode.")
    if (
        hasattr(model.network, "pretrained_cfg")
        and model.origin("std") == "assumed"
        and model.preprocessing.std == (1.0,)
    ):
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
    """A hash of the weights and settings behind these models' outcomes in these cells."""
    described = manifest["surrogates"] | manifest["targets"]
    return digest(
        [manifest["data"]["fingerprint"], manifest["seed"], manifest["precision"]],
        {name: [dict(described[name])[key] for key in MODEL_IDENTITY] for name in models},
        {name: [dict(manifest["cells"][name])[key] for key in CELL_IDENTITY] for name in cells},
    )


def stopped_siblings(folder: Path, manifest: Manifest) -> list[Path]:
    """The default folders of this same command from before its unreadable images were mended."""
    title = folder.name.rpartition("-")[0]
    marked = (path.parent for path in folder.parent.glob(f"{title}-*/{UNREADABLE_LIST}"))
    return [other for other in marked if other != folder and not obstacle(other, manifest)]


def default_folder(suite: Suite, manifest: Manifest, reusable: bool) -> Path:
    """The same command finds the same folder, as long as its models and attacks behave alike."""
    title = re.sub(r"[^\w.+-]+", "_", f"{suite.name}-{'+'.join(manifest['targets'])}")[:80]
    if not reusable:
        return Path("reports") / f"{title}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    models = [*manifest["targets"], *manifest["surrogates"]]
    name = f"{title}-{identity(manifest, models, list(manifest['cells']))[:8]}"
    # Behaviour is compared with a tolerance, so it cannot be a part of the hash.
    folders = (Path("reports", name if number == 1 else f"{name}.{number}") for number in count(1))
    return next(
        folder
        for folder in folders
        if not (folder / FILE_NAME).is_file() or not conflict(read_manifest(folder), manifest)
    )
