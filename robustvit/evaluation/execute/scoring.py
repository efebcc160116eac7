"""Turn what an attack returns into each cell's outcomes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.base import Attack, Stepper
from robustvit.attacks.losses import margin
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.plan.cells import Cell
from robustvit.evaluation.plan.jobs import Job
from robustvit.evaluation.schedule.attack_result import AttackResult
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.evaluation.verify.faults import BAD_OUTPUT, FAULTS, can_be_robust
from robustvit.evaluation.verify.predictions import is_correct, is_usable
from robustvit.evaluation.verify.random_models import fresh_draws, share_right
from robustvit.evaluation.verify.rounding import is_sampled, lead
from robustvit.runs.outcomes import MEANS

# Of each batch of successes, this many are shown to the model again.
RECHECKED = 2
# Where an attack has found no mistake, so that the clean prediction stands.
NO_CLASS = -1
Columns = dict[str, Tensor]


def clean_columns(batch: CleanBatch) -> Columns:
    columns = {"robust": batch.correct, "fault": ~is_usable(batch.logits) * BAD_OUTPUT}
    if batch.draws is not None:
        columns["share"] = share_right(batch.draws, batch.label)
    return columns


def direct_columns(
    job: Job, batch: CleanBatch, result: AttackResult, passes: Mapping[Attack, Tensor]
) -> Iterator[tuple[Cell, Columns]]:
    """For a job that stops at the first mistake. `passes` has each of its attacks' counts."""
    clean, shared = batch.clean[result.row], _target_reached(job, batch, result, batch.model)
    distance = job.attack.threat.length(result.image - clean)
    if batch.model.is_random and not job.attack.finds_smallest:
        logits, shared["share"] = _expectation(batch, result)
        is_wrong = ~is_correct(logits, batch.label[result.row])
        result = replace(result, fooled=is_wrong, predicted=logits.argmax(1))
    for cell in job.cells:
        steps = cell.attack.total_steps if isinstance(cell.attack, Stepper) else math.inf
        fooled = result.fooled & (result.step <= steps)
        spent = result.passes - (result.step - steps).clamp(min=0).long()
        if len(passes) > 1:  # a success counts for the budgets that contain it
            fooled = fooled & cell.attack.allows(result.image, clean)
            spent = passes[cell.attack][result.row]
        columns = {"robust": ~fooled, "fault": result.fault, "passes": spent}
        columns |= {"distance": distance.where(fooled, torch.nan), "means": result.means * fooled}
        columns["prediction"] = result.predicted.where(fooled, NO_CLASS)
        yield cell, columns | shared


def final_image_columns(
    job: Job, source: CleanBatch, target: CleanBatch, result: AttackResult
) -> Columns:
    """For a job that runs to its end on `source`, and whose last image `target` classifies."""
    columns = {"distance": job.attack.threat.length(result.image - source.clean[result.row])}
    if target.model.is_random:
        logits, columns["share"] = _expectation(target, result)
    else:
        logits = _verified_logits(target, result, job.title)
    fault = torch.where(is_usable(logits), result.fault, BAD_OUTPUT)
    top1 = is_correct(logits, target.label[result.row]) & can_be_robust(fault)
    columns |= {"robust": top1, "top1": top1, "fault": fault, "passes": result.passes}
    columns["prediction"] = logits.argmax(1)
    return columns | _target_reached(job, source, result, target.model, logits)


def as_arrays(batch: CleanBatch, row: Tensor, columns: Columns) -> dict[str, np.ndarray]:
    """An attack's `columns` for the store. An image that is wrong when clean is never robust."""
    correct, top = is_correct(batch.logits[row], batch.label[row]), batch.logits[row].argmax(1)
    changed = columns.get("prediction", top)
    # Only the image that an attack returns can turn a clean mistake into another class.
    prediction = changed.where((changed != NO_CLASS) & (correct | ("top1" in columns)), top)
    return stored_arrays(
        batch, row, columns | {"robust": columns["robust"] & correct, "prediction": prediction}
    )


def stored_arrays(batch: CleanBatch, row: Tensor, columns: Columns) -> dict[str, np.ndarray]:
    """`columns` of these rows as the outcome store takes them."""
    logits, label = batch.logits[row], batch.label[row]
    columns = columns | {"label": label, "clean_correct": is_correct(logits, label)}
    columns["clean_prediction"] = logits.argmax(1)
    columns["robust"] = columns["robust"] & can_be_robust(columns["fault"])
    arrays = {name: values.cpu().numpy() for name, values in columns.items()}
    arrays["error"] = np.array([text or None for text in FAULTS])[arrays.pop("fault")]
    if "means" in arrays:
        arrays["means"] = np.array([text or None for text in MEANS])[arrays["means"]]
    return arrays


def has_lucky_success(batch: CleanBatch, result: AttackResult) -> bool:
    """Whether a user's own code, asked again, clearly gets right an image that fooled it."""
    if batch.model.profile.is_library_model or batch.model.is_random:
        return False
    # A success that is only a rare draw of the model comes late in its attack.
    late = result[(result.passes * result.fooled).topk(min(RECHECKED, len(result))).indices]
    if not len(late := late[late.fooled]):
        return False
    logits = batch.model.logits(late.image)
    gap = margin(logits, batch.label[late.row])
    return bool((gap < -0.01 * logits.nan_to_num(0, 0, 0).std(1)).any())


def _expectation(batch: CleanBatch, result: AttackResult) -> tuple[Tensor, Tensor]:
    """Of a random model: its mean logits on these points, and how often it is right."""
    draws = fresh_draws(batch.model.logits, result.image, batch.key[result.row])
    return draws.mean(1), share_right(draws, batch.label[result.row]) * can_be_robust(result.fault)


def _verified_logits(batch: CleanBatch, result: AttackResult, salt: str) -> Tensor:
    """Logits whose top class is fp32's. `salt` varies which clear verdicts fp32 checks."""
    model = batch.model
    if not (model.profile.is_library_model and model.passes.reduces(gradient=False)):
        return model.logits(result.image)
    logits, band = model.logits(result.image, reduced=True), batch.band[result.row]
    again = ~((lead(logits) > band) & is_usable(logits)) | is_sampled(batch.key[result.row], salt)
    if again.any():
        exact, top = model.logits(result.image[again]), logits[again].argmax(1)
        model.passes.check_rounding(margin(exact, top), margin(logits[again], top), band[again])
        logits[again] = exact
    return logits


def _target_reached(
    job: Job,
    source: CleanBatch,
    result: AttackResult,
    judge: PreparedModel,
    logits: Tensor | None = None,
) -> Columns:
    """For a targeted attack, whether `judge` gives each image the class that was aimed at."""
    if not job.attack.is_targeted:
        return {}
    names = source.model.classes.names
    target = job.attack.target_class(source.label[result.row], source.key[result.row], len(names))
    position = {name: at for at, name in enumerate(judge.classes.names)}
    theirs = target.new_tensor([position.get(name, at) for at, name in enumerate(names)])
    logits = judge.logits(result.image) if logits is None else logits
    return {"hit": logits.argmax(1) == theirs[target]}
