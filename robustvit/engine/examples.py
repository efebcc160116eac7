"""Pick one success of each job for the report's gallery."""

from collections.abc import Sequence
from pathlib import Path

from robustvit.data.label_spaces import readable_name
from robustvit.engine.jobs import Work
from robustvit.engine.rows import Found
from robustvit.results.gallery import example_path, save_example
from robustvit.results.outcomes import Outcomes


class ExamplePicker:
    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names
        self._shown: set[int] = set()

    def offer(self, work: Work, found: Found, outcomes: list[Outcomes]) -> None:
        longest = max(work.job.cells, key=lambda cell: cell.attack.effort or 0).id
        runners = {seen.runner.model.name: seen.runner for seen in (work.source, *work.targets)}
        for batch in outcomes:
            if batch.cell != longest or example_path(self.folder, batch.target, longest).exists():
                continue
            columns = batch.columns
            flipped = columns["clean_correct"] & ~columns["robust"] & ~columns["error"].astype(bool)
            if not flipped.any():
                continue
            at = min(flipped.nonzero()[0], key=lambda row: batch.index[row] in self._shown)
            runner, image = runners[batch.target], found.image[at]
            prediction = int(runner.verdicts(image[None]).argmax())
            if prediction != columns["label"][at]:  # a random model may change its mind
                self._shown.add(int(batch.index[at]))
                save_example(
                    self.folder,
                    work.source.rows.clean[found.row[at]].cpu().numpy(),
                    image.cpu().numpy(),
                    target=batch.target,
                    cell=longest,
                    image=self.names[batch.index[at]],
                    label=readable_name(runner.classes[columns["label"][at]]),
                    prediction=readable_name(runner.classes[prediction]),
                )
