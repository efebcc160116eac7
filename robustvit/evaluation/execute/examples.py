"""Pick one success of each job for the report's gallery."""

from collections.abc import Sequence
from pathlib import Path

from robustvit.data.labels.classes import readable_name
from robustvit.evaluation.plan.jobs import Job
from robustvit.evaluation.schedule.attack_result import AttackResult
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.runs.gallery import example_path, save_example
from robustvit.runs.outcomes import Outcomes


class ExamplePicker:
    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names
        self._shown: set[int] = set()

    def offer(
        self, job: Job, source: CleanBatch, result: AttackResult, outcomes: list[Outcomes]
    ) -> None:
        longest = max(job.cells, key=lambda cell: cell.attack.iterations or 0).id
        targets = {target.name: target for target in job.targets}
        for batch in outcomes:
            if batch.cell != longest or example_path(self.folder, batch.target, longest).exists():
                continue
            columns = batch.columns
            flipped = columns["clean_correct"] & ~columns["robust"] & ~columns["error"].astype(bool)
            if not flipped.any():
                continue
            at = min(flipped.nonzero()[0], key=lambda row: batch.index[row] in self._shown)
            model, image = targets[batch.target], result.image[at]
            prediction = int(model.logits(image[None]).argmax())
            if prediction != columns["label"][at]:  # a random model may change its mind
                self._shown.add(int(batch.index[at]))
                save_example(
                    self.folder,
                    source.clean[result.row[at]].cpu().numpy(),
                    image.cpu().numpy(),
                    target=batch.target,
                    cell=longest,
                    image=self.names[batch.index[at]],
                    label=readable_name(model.classes.names[columns["label"][at]]),
                    prediction=readable_name(model.classes.names[prediction]),
                )
