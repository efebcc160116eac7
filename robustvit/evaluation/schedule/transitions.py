"""How an image's state changes under a stepper, as pure functions that can be compiled."""

from copy import copy
from dataclasses import fields

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.losses import log_odds, margin
from robustvit.attacks.randomness import key_of
from robustvit.attacks.selection import select
from robustvit.errors import RobustvitError
from robustvit.evaluation.schedule.attack_result import AttackResult
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.evaluation.verify.faults import (
    BAD_GRADIENT,
    BAD_OUTPUT,
    OUT_OF_BOUNDS,
    ZERO_GRADIENT,
)
from robustvit.evaluation.verify.predictions import is_usable
from robustvit.evaluation.verify.rounding import is_sampled, lead, with_comparison

# All that `retire` reads, beside the point itself.
RETIRED = ("row", "clean", "fooled", "predicted", "step", "passes", "fault", "had_gradient")
# The entries on which verdicts rest. An attack may read them, and never write them.
RESERVED = frozenset(
    {*RETIRED, "label", "key", "step", "finished", "unsure", "kept", "peak", "peak_point", "offset"}
    | {"band", "is_checked", "rounded_margin", "close_share"}
)


class Transitions:
    """`admit` starts an image, `observe` judges its point, `move` steps it, and `retire` ends it.

    Args:
        to_the_end: A success does not end an image's attack, as for transfer.
        reduced: The logits are rounded. An image whose verdict needs fp32 is then marked `unsure`,
            and leaves with the state that it had before the step.
    """

    def __init__(
        self, attack: Stepper, to_the_end: bool, reduced: bool, is_random: bool = False
    ) -> None:
        self.attack, self.to_the_end = attack, to_the_end
        # On a random model, even a point that falls short costs accuracy.
        is_graded = is_random and not (
            to_the_end or attack.finds_smallest or attack.queries_outside_budget
        )
        self.returns_best = attack.returns_best or is_graded
        self.outlasts_success = attack.outlasts_success
        self.stops_early = attack.ends_at_success or not (to_the_end or self.outlasts_success)
        # Nobody asks what the surrogate makes of the final image.
        self.skips_last_point = to_the_end and attack.returns_last
        self.keeps_successes = not (self.stops_early or self.skips_last_point)
        self.can_be_unsure = reduced and (attack.ends_at_success or not to_the_end)

    def for_compiling(self, device: torch.device) -> "Transitions":
        """A copy whose budgets are tensors, so that one compiled step serves every budget."""
        compilable = copy(self)
        compilable.attack = copy(self.attack)
        for field in fields(self.attack):
            if isinstance(value := getattr(self.attack, field.name), float):
                tensor = torch.full((), float(value), device=device)
                object.__setattr__(compilable.attack, field.name, tensor)
        return compilable

    def admit(self, batch: CleanBatch, chosen: Tensor, check_all: bool) -> State:
        """`check_all` sends every image's last point to fp32, not only a sample."""
        zeros, logits = torch.zeros_like(chosen), batch.logits[chosen]
        image = chosen if batch.image_index is None else batch.image_index[chosen]
        state = {
            **{name: values.index_select(0, chosen) for name, values in batch.inputs.items()},
            "row": chosen,
            "clean": batch.clean.index_select(0, image),
            "label": batch.label[chosen],
            "key": batch.key[chosen] ^ key_of(self.attack.stream),
            "steps": zeros + self.attack.total_steps,
            **dict.fromkeys(("predicted", "step", "passes", "fault"), zeros),
            **dict.fromkeys(("fooled", "finished", "unsure", "had_gradient"), zeros.bool()),
        }
        state |= self._own_entries(state, self.attack.init(state, logits))
        if (name := self.attack.best_loss_key) and name not in state:
            raise RobustvitError(
                f"{self.attack.name}: best_loss_key is {name}, which init does not return"
            )
        if self.keeps_successes:
            state["kept"] = state["clean"]
        if self.returns_best:
            state |= {"peak_point": state["x"], "peak": zeros - torch.inf}
        if self.can_be_unsure:
            state |= dict.fromkeys(("rounded_margin", "close_share"), zeros.float())
            state["band"] = batch.band[chosen]
            state["is_checked"] = is_sampled(state["key"], self.attack.budget) | check_all
        if not self.starts_moved(batch):
            return state
        gradient = batch.gradient.index_select(0, chosen)  # type: ignore[union-attr]
        return self.move(self.judge(state, logits), log_odds(logits, state["label"]), gradient)

    def _own_entries(self, state: State, changes: State) -> State:
        for name, value in changes.items():
            if name in RESERVED and value is not state.get(name):
                raise RobustvitError(
                    f"{self.attack.name} writes the state's entry {name}, which is robustvit's; "
                    "give it another name"
                )
        return changes

    def starts_moved(self, batch: CleanBatch) -> bool:
        """Whether the clean pass already gives the first step."""
        return self.attack.starts_clean and batch.gradient is not None

    def observe(self, state: State, logits: Tensor, loss: Tensor) -> State:
        """Count a pass and judge its point, or else mark the image as unsure."""
        judged = self.judge(state | {"passes": state["passes"] + ~state["finished"]}, logits)
        if self.returns_best:
            is_higher = loss > state["peak"]
            judged["peak"] = torch.where(is_higher, loss, state["peak"])
            judged["peak_point"] = select(is_higher, state["x"], state["peak_point"])
        if not self.can_be_unsure:
            return judged
        band, gap = state["band"], margin(logits, state["label"])
        # A targeted attack also cares which of the wrong classes leads.
        distance = lead(logits) if self.outlasts_success else gap.abs()
        unsure = (distance <= band) | (state["is_checked"] & judged["finished"])
        ours = {"rounded_margin": gap}
        if name := self.attack.best_loss_key:
            ours["close_share"], is_too_close = with_comparison(
                state["close_share"], loss - state[name], band
            )
            unsure = unsure | is_too_close
        unsure = unsure & (judged["fault"] == 0) & ~state["finished"]
        ours |= {"unsure": unsure, "finished": judged["finished"] | unsure}
        return _unless(unsure, state, judged) | ours

    def judge(self, state: State, logits: Tensor) -> State:
        allowed = self.attack.allows(state["x"], state["clean"])
        fault = torch.where(is_usable(logits), state["fault"], BAD_OUTPUT)
        if not self.attack.queries_outside_budget:
            fault = torch.where(allowed, fault, OUT_OF_BOUNDS)
        top = logits.argmax(1)
        wrong = (top != state["label"]) & (fault == 0) & allowed
        fooled = state["fooled"] | wrong
        finished = state["finished"] | (fault > 0) | (state["step"] >= state["steps"])
        if self.stops_early:
            finished = finished | fooled
        elif not self.to_the_end:
            finished = finished | self.attack.is_satisfied(logits, state)
        changes = {"fault": fault, "fooled": fooled, "finished": finished}
        if self.keeps_successes:
            wrong = wrong & self.attack.improves(state)
            changes["kept"] = select(wrong, state["x"], state["kept"])
        return state | changes | {"predicted": torch.where(wrong, top, state["predicted"])}

    def move(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        """Step the unfinished rows. A finished row keeps its point and its count of steps."""
        finished, fault, had_gradient = state["finished"], state["fault"], state["had_gradient"]
        if self.attack.uses_gradient:
            size = gradient.abs().flatten(1).amax(1)
            fault = torch.where(finished | size.isfinite(), fault, BAD_GRADIENT)
            had_gradient = had_gradient | (~finished & (size > 0))
            finished = finished | (fault > 0)
        changes = self._own_entries(state, self.attack.step(state, loss, gradient))
        # An unsure row goes on elsewhere, so it keeps all of its state.
        changes |= _unless(finished, state, changes if self.can_be_unsure else {"x": changes["x"]})
        step = state["step"] + ~finished
        if self.skips_last_point:
            finished = finished | (step >= state["steps"])
        ours = {"step": step, "finished": finished, "fault": fault, "had_gradient": had_gradient}
        return state | changes | ours

    def reopened(self, state: State) -> State:
        """An unsure image's state, ready to have its point judged again."""
        state = state | dict.fromkeys(("finished", "unsure"), torch.zeros_like(state["finished"]))
        if name := self.attack.best_loss_key:
            # A rounded loss cannot be compared with an exact one. This point is as good as any.
            state[name] = torch.full_like(state[name], -torch.inf)
        return state

    @property
    def retired_entries(self) -> tuple[str, ...]:
        peak = ("peak", "peak_point") if self.returns_best else ()
        return (*RETIRED, "kept" if self.keeps_successes else "x", *peak)

    def retire(self, state: State) -> AttackResult:
        clean, fooled, step = state["clean"], state["fooled"], state["step"]
        image = state["kept" if self.keeps_successes else "x"]
        if self.returns_best or not self.attack.returns_last:
            image = select(fooled, image, state["peak_point"] if self.returns_best else clean)
        fault = torch.where(self.attack.allows(image, clean), state["fault"], OUT_OF_BOUNDS)
        if self.attack.uses_gradient:
            never_moved = ~state["had_gradient"] & ~fooled & (fault == 0) & (step > 0)
            fault = torch.where(never_moved, ZERO_GRADIENT, fault)
        names = state.keys() & {"fooled", "predicted", "step", "passes", "peak"}
        known = {name: state[name] for name in names}
        return AttackResult.of(state["row"], image, fault=fault, **known)


def _unless(stays: Tensor, before: State, after: State) -> State:
    return {
        name: value if value is before[name] else select(stays, before[name], value)
        for name, value in after.items()
    }
