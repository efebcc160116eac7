"""The one training loop: step, validate, keep the best, and be ready to stop at any time."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from robustvit.config.options import TrainingOptions
from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.training import history
from robustvit.training.objectives.base import Measures
from robustvit.training.splits import TrainingData
from robustvit.training.trainer import Trainer
from robustvit.utils.progress import progress_bar

log = logging.getLogger(__name__)
SAVE_SECONDS = 300
# In points. Equal counts of right images can give means that differ by less.
ROUNDING = 5e-5
# Reading the loss makes the host wait for a GPU, so there it is checked once in this many images.
IMAGES_BETWEEN_CHECKS = 4096


class Loop:
    """`checkpoint` holds the best weights so far. Its `training` entry holds the run's state."""

    def __init__(
        self, trainer: Trainer, data: TrainingData, checkpoint: Checkpoint, out: Path
    ) -> None:
        self.trainer, self.data, self.checkpoint, self.out = trainer, data, checkpoint, out
        self.objective, self.ranks = trainer.objective, trainer.ranks
        self.batches, self.compute = trainer.batches, trainer.compute
        self.state = checkpoint.training
        fresh = {"step": 0, "steps": self.batches.steps, "history": [], "best": None}
        self.state |= fresh | self.state
        # Training figures since the last validation: summed over ranks, and this rank's newest.
        self.sums: dict[str, float] = {}
        self.newest: Measures = {}
        if resume := self.state.pop("resume", None):
            trainer.restore(resume)
            self.sums = resume["sums"]
        self.saved_at, self.saved_step = time.monotonic(), self.state["step"]
        self.is_first_rank = self.ranks.rank == 0
        self.board: Any = None

    def run(self, options: TrainingOptions) -> Checkpoint:
        steps = range(self.state["step"], self.state["steps"])
        if options.tensorboard and self.is_first_rank:
            self.board = history.open_tensorboard(options.tensorboard, steps.start)
        between_checks = min(max(IMAGES_BETWEEN_CHECKS // self.batches.size, 1), 20)
        if self.ranks.device.type == "cpu":
            between_checks = 1
        with (
            _deferred_interrupts() as stop,
            closing(self.trainer.stream(steps)) as stream,
            progress_bar(len(steps), options.progress and self.is_first_rank) as advance,
        ):
            if self._validation_is_due():
                self._validate()
            self._save()  # claims the file, and finds a full disk before any work is done
            for step in steps:
                for name, value in self.trainer.step(step, stream).items():
                    self.newest[name] = self.newest.get(name, 0) + value
                self.state["step"] = step + 1
                advance(1, f"step {step + 1} of {steps.stop}")
                if self._validation_is_due() or (step + 1) % between_checks == 0:
                    self._check(stop.is_set())
        return self._finish()

    def _validation_is_due(self) -> bool:
        step, rows = self.state["step"], self.state["history"]
        is_due = step % self.batches.validate_every == 0 or step == self.state["steps"]
        is_done = bool(rows) and rows[-1]["step"] == step
        return is_due and not is_done and (step > 0 or self.objective.validates_first)

    def _check(self, asked_to_stop: bool) -> None:
        totals = self.ranks.total(torch.stack(list(self.newest.values()))).tolist()
        if not all(map(math.isfinite, totals)):
            raise self._diverged()
        for name, value in zip(self.newest, totals, strict=True):
            self.sums[name] = self.sums.get(name, 0.0) + value
        self.newest = {}
        is_overdue = time.monotonic() - self.saved_at > SAVE_SECONDS
        stop, overdue = self.ranks.anyone(asked_to_stop, is_overdue)
        if stop:  # a kill may follow within seconds, so a validation that is due has to wait
            self._save()
            raise KeyboardInterrupt
        if validates := self._validation_is_due():
            self._validate()
        if validates or overdue:
            self._save()

    def _diverged(self) -> RobustvitError:
        return RobustvitError(
            f"the loss is NaN or infinite by step {self.state['step']}; {self.out} keeps step "
            f"{self.saved_step}. Try a lower learning_rate, with another --out"
        )

    def _validate(self) -> None:
        step, rows, ema = self.state["step"], self.state["history"], self.trainer.ema
        scored = (self.data.validation, self.ranks, self.compute.micro_batch)
        with self.compute.backend.training():  # the test figures alone need fp32
            measures = self.objective.score(*scored, ema.module if ema else None)
        figures = {name: float(value) for name, value in self.objective.tune(measures).items()}
        if not all(map(math.isfinite, figures.values())):
            raise self._diverged()
        taken = step - (rows[-1]["step"] if rows else 0)
        row = {"step": step, "epoch": step / self.batches.steps_per_epoch}
        row["learning_rate"] = min(group["lr"] for group in self.trainer.optimizer.param_groups)
        row |= {f"train_{name}": total / taken for name, total in self.sums.items()}
        row |= {f"val_{name}": value for name, value in figures.items()}
        if self.objective.branches:
            row |= history.chance_levels(self.objective.branches[0].places)
        rows.append(row)
        self.sums = {}
        # A tie goes to the later model, which has seen more.
        figure = self.objective.chosen_by
        margin = 100 * self.trainer.recipe.optimization.tie_images / len(self.data.validation)
        if figures[figure] >= max(each[f"val_{figure}"] for each in rows) - margin - ROUNDING:
            self.state["best"] = {
                "step": step,
                "figure": figure,
                "value": round(figures[figure], 4),
            }
            self._keep_weights()
        log.info("%s", history.describe(row))
        if self.board:
            for name, value in row.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()

    def _keep_weights(self) -> None:
        ema = self.trainer.ema
        self.checkpoint = replace(
            self.checkpoint,
            model=_on_host(self.objective.model.network.state_dict()),
            jigsaw=_on_host(self.objective.jigsaw_heads().state_dict() or None),
            ema=_on_host(ema.module.state_dict()) if ema else None,
        )

    def _save(self) -> None:
        if not all(weight.isfinite().all() for weight in self.objective.parameters()):
            raise self._diverged()
        if self.state["best"] is None:
            self._keep_weights()
        if self.is_first_rank:
            resume = _on_host(self.trainer.state()) | {"sums": self.sums}
            replace(self.checkpoint, training=self.state | {"resume": resume}).save(self.out)
            if self.state["history"]:
                history.write_metrics(self.state["history"], self.out)
        self.saved_at, self.saved_step = time.monotonic(), self.state["step"]

    def _finish(self) -> Checkpoint:
        """Score the chosen weights on the test split, once."""
        self.objective.model.network.load_state_dict(self.checkpoint.model)
        if self.checkpoint.jigsaw:
            self.objective.jigsaw_heads().load_state_dict(self.checkpoint.jigsaw)
        measures = self.objective.score(self.data.test, self.ranks, self.compute.micro_batch)
        self.state["test"] = {name: float(v) for name, v in measures.items() if v.ndim == 0}
        self.state["test"]["n"] = len(self.data.test)
        if self.is_first_rank:
            history.plot_curves(self.state["history"], self.out)
            self.checkpoint.save(self.out)
        if self.board:
            self.board.close()
        self.ranks.anyone(False)  # nobody reads the file before it is there
        return self.checkpoint


def _on_host(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda value: value.detach().to("cpu", copy=True), tree)


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step end and be saved. A second Ctrl-C does not."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
