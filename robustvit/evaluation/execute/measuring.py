"""Run the jobs that search for nothing: corruptions and certificates."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.measures import Certifier, ImageChange
from robustvit.data.image_set import ImageSet, Unreadable
from robustvit.data.stream import chunks
from robustvit.data.transforms import as_floats
from robustvit.evaluation.execute.chunk import Chunk
from robustvit.evaluation.execute.scoring import final_image_columns, stored_arrays
from robustvit.evaluation.plan.jobs import Job
from robustvit.evaluation.schedule.attack_result import AttackResult
from robustvit.evaluation.schedule.search import is_reduced
from robustvit.runs.outcomes import Outcomes

# A published set has no clean images, so these would describe its mildest corruption.
ABOUT_THE_CLEAN_IMAGE = ("clean_correct", "clean_prediction", "distance")


def measure(
    chunk: Chunk, job: Job, images: ImageSet, unreadable: list[Unreadable]
) -> Iterator[list[Outcomes]]:
    """The outcomes of the job's pending images, a few images at a time."""
    if isinstance(job.attack, Certifier):
        return _certified(chunk, job, job.attack)
    assert isinstance(job.attack, ImageChange)
    changed = _changed_images(chunk, job, job.attack, images, unreadable)
    return (_scored(chunk, job, result, bool(images.versions)) for result in changed)


def _changed_images(
    chunk: Chunk, job: Job, change: ImageChange, images: ImageSet, unreadable: list[Unreadable]
) -> Iterator[AttackResult]:
    pending, model = chunk.pending(job), job.source
    if change.generated:
        for row in torch.from_numpy(pending).to(model.device).split(model.batch_size.images):
            yield AttackResult.of(row, change.generate(chunk.clean[row], chunk.key[row]))
        return
    version, size = images.version(change.version_name), 4 * model.batch_size.images
    stream = chunks(
        version, chunk.index[pending], model.preprocessing, size, unreadable, model.device
    )
    for index, pixels in stream:
        if len(index):
            row = torch.from_numpy(np.searchsorted(chunk.index, index)).to(model.device)
            yield AttackResult.of(row, as_floats(pixels.to(model.device)))


def _scored(chunk: Chunk, job: Job, result: AttackResult, is_published: bool) -> list[Outcomes]:
    index, outcomes = chunk.index[result.row.cpu().numpy()], []
    for target in job.targets:
        batch = chunk.clean_batch(target)
        columns = final_image_columns(job, batch, batch, result)
        arrays = stored_arrays(batch, result.row, columns | {"passes": result.passes + 1})
        precision = target.passes.precision if is_reduced(job.attack, target) else "fp32"
        arrays["precision"] = np.full(len(index), precision)
        for name in ABOUT_THE_CLEAN_IMAGE if is_published else ():
            del arrays[name]
        outcomes += [Outcomes(target.name, cell.id, index, arrays) for cell in job.cells]
    return outcomes


def _certified(chunk: Chunk, job: Job, certifier: Certifier) -> Iterator[list[Outcomes]]:
    model, batch = job.source, chunk.clean_batch(job.source)
    pending: Tensor = torch.from_numpy(chunk.pending(job)).to(model.device)
    radii = [cell.attack.budget or 0 for cell in job.cells]
    inputs = batch.clean[pending], batch.label[pending], batch.key[pending]
    size = model.slots(reduced=False, gradient=False)
    for found in certifier.certify(model.logits, *inputs, radii, size):
        row, outcomes = pending[found.row], []
        for at, cell in enumerate(job.cells):
            columns = {"robust": found.certified[:, at], "passes": found.draws[:, at]}
            arrays = stored_arrays(batch, row, columns | {"fault": 0 * row})
            arrays["precision"] = np.full(len(row), "fp32")
            outcomes.append(Outcomes(model.name, cell.id, chunk.index[row.cpu().numpy()], arrays))
        yield outcomes
