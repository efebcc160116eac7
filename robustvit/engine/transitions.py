"""One image's life under a stepper, as pure functions of batched tensors."""

from copy import copy
from dataclasses import fields

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.losses import log_odds, margin
from robustvit.attacks.randomness import key_of
from robustvit.engine.outputs import is_usable
from robustvit.engine.precision import is_sampled, lead, with_comparison
from robustvit.engine.rows import (
    BAD_GRADIENT,
    BAD_OUTPUT,
    OUT_OF_BOUNDS,
    ZERO_GRADIENT,
    Found,
    Rows,
)
from robustvit.images import select

# All that `retire` reads, beside the point itself.
RETIRED = ("row", "clean", "fooled", "age", "passes", "fault", "had_gradient")


class Transitions:
    """With `to_the_end`, as for transfer, a success does not end an image's attack.

    With `reduced`, the logits are rounded. An image whose verdict needs fp32 is then `doubted`,
    and leaves with the state that it had before the step.
    """

    def __init__(
        self, attack: Stepper, to_the_end: bool, reduced: bool, is_random: bool = False
    ) -> None:
        self.attack, self.to_the_end = attack, to_the_end
        # On a random model, even a point that falls short costs accuracy.
        is_graded = is_random and not (to_the_end or attack.finds_smallest or attack.leaves_ball)
        self.keeps_peak = attack.keeps_peak or is_graded
        self.outlasts_success = attack.outlasts_success
        self.stops_early = attack.ends_at_success or not (to_the_end or self.outlasts_success)
        # Nobody asks what the surrogate makes of the final image.
        self.skips_last_point = to_the_end and attack.returns_last
        self.keeps_successes = not (self.stops_early or self.skips_last_point)
        self.has_doubts = reduced and (attack.ends_at_success or not to_the_end)

    def for_compiling(self, device: torch.device) -> "Transitions":
        """A twin whose budgets are tensors, so that one compiled step serves every budget."""
        twin = copy(self)
        twin.attack = copy(self.attack)
        for field in fields(self.attack):
            if isinstance(value := getattr(self.attack, field.name), float):
                tensor = torch.full((), float(value), device=device)
                object.__setattr__(twin.attack, field.name, tensor)
        return twin

    def admit(self, rows: Rows, chosen: Tensor, check_all: bool) -> State:
        """`check_all` sends every image's last point to fp32, not only a sample."""
        zeros, logits = torch.zeros_like(chosen), rows.logits[chosen]
        image = chosen if rows.origin is None else rows.origin[chosen]
        state = {
            **{name: values.index_select(0, chosen) for name, values in rows.inputs.items()},
            "row": chosen,
            "clean": rows.clean.index_select(0, image),
            "label": rows.label[chosen],
            "key": rows.key[chosen] ^ key_of(self.attack.stream),
            "last_age": zeros + self.attack.last_age,
            **dict.fromkeys(("age", "passes", "fault"), zeros),
            **dict.fromkeys(("fooled", "finished", "doubted", "had_gradient"), zeros.bool()),
        }
        state |= self.attack.init(state, logits)
        if self.keeps_successes:
            state["kept"] = state["clean"]
        if self.keeps_peak:
            state |= {"peak_point": state["x"], "peak": zeros - torch.inf}
        if self.has_doubts:
            state |= dict.fromkeys(("rounded_margin", "close_share"), zeros.float())
            state["band"] = rows.band[chosen]
            state["is_checked"] = is_sampled(state["key"], self.attack.bound) | check_all
        if not self.starts_moved(rows):
            return state
        gradient = rows.gradient.index_select(0, chosen)  # type: ignore[union-attr]
        return self.move(self.judge(state, logits), log_odds(logits, state["label"]), gradient)

    def starts_moved(self, rows: Rows) -> bool:
        """Whether the clean pass already gives the first step."""
        return self.attack.starts_clean and rows.gradient is not None

    def observe(self, state: State, logits: Tensor, loss: Tensor) -> State:
        """Count a pass and judge its point, or else doubt it."""
        judged = self.judge(state | {"passes": state["passes"] + ~state["finished"]}, logits)
        if self.keeps_peak:
            is_higher = loss > state["peak"]
            judged["peak"] = torch.where(is_higher, loss, state["peak"])
            judged["peak_point"] = select(is_higher, state["x"], state["peak_point"])
        if not self.has_doubts:
            return judged
        band, gap = state["band"], margin(logits, state["label"])
        # A targeted attack also cares which of the wrong classes leads.
        distance = lead(logits) if self.outlasts_success else gap.abs()
        doubted = (distance <= band) | (state["is_checked"] & judged["finished"])
        ours = {"rounded_margin": gap}
        if name := self.attack.compares_with:
            ours["close_share"], is_blunted = with_comparison(
                state["close_share"], loss - state[name], band
            )
            doubted = doubted | is_blunted
        doubted = doubted & (judged["fault"] == 0) & ~state["finished"]
        ours |= {"doubted": doubted, "finished": judged["finished"] | doubted}
        return _unless(doubted, state, judged) | ours

    def judge(self, state: State, logits: Tensor) -> State:
        allowed = self.attack.allows(state["x"], state["clean"])
        fault = torch.where(is_usable(logits), state["fault"], BAD_OUTPUT)
        if not self.attack.leaves_ball:
            fault = torch.where(allowed, fault, OUT_OF_BOUNDS)
        wrong = (logits.argmax(1) != state["label"]) & (fault == 0) & allowed
        fooled = state["fooled"] | wrong
        finished = state["finished"] | (fault > 0) | (state["age"] >= state["last_age"])
        if self.stops_early:
            finished = finished | fooled
        elif not self.to_the_end:
            finished = finished | self.attack.is_satisfied(logits, state)
        changes = {"fault": fault, "fooled": fooled, "finished": finished}
        if self.keeps_successes:
            changes["kept"] = select(wrong & self.attack.improves(state), state["x"], state["kept"])
        return state | changes

    def move(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        """Step the unfinished rows. A finished row keeps its point and its age."""
        finished, fault, had_gradient = state["finished"], state["fault"], state["had_gradient"]
        if self.attack.uses_gradient:
            size = gradient.abs().flatten(1).amax(1)
            fault = torch.where(finished | size.isfinite(), fault, BAD_GRADIENT)
            had_gradient = had_gradient | (~finished & (size > 0))
            finished = finished | (fault > 0)
        changes = self.attack.step(state, loss, gradient)
        # A doubted row goes on elsewhere, so it keeps all of its state.
        changes |= _unless(finished, state, changes if self.has_doubts else {"x": changes["x"]})
        age = state["age"] + ~finished
        if self.skips_last_point:
            finished = finished | (age >= state["last_age"])
        ours = {"age": age, "finished": finished, "fault": fault, "had_gradient": had_gradient}
        return state | changes | ours

    def reopened(self, state: State) -> State:
        """A doubted image's state, ready to have its point judged again."""
        state = state | dict.fromkeys(("finished", "doubted"), torch.zeros_like(state["finished"]))
        if name := self.attack.compares_with:
            # A rounded loss cannot be compared with an exact one. This point is as good as any.
            state[name] = torch.full_like(state[name], -torch.inf)
        return state

    @property
    def retired_entries(self) -> tuple[str, ...]:
        peak = ("peak", "peak_point") if self.keeps_peak else ()
        return (*RETIRED, "kept" if self.keeps_successes else "x", *peak)

    def retire(self, state: State) -> Found:
        clean, fooled, age = state["clean"], state["fooled"], state["age"]
        image = state["kept" if self.keeps_successes else "x"]
        if self.keeps_peak or not self.attack.returns_last:
            image = select(fooled, image, state["peak_point"] if self.keeps_peak else clean)
        fault = torch.where(self.attack.allows(image, clean), state["fault"], OUT_OF_BOUNDS)
        if self.attack.uses_gradient:
            blind = ~state["had_gradient"] & ~fooled & (fault == 0) & (age > 0)
            fault = torch.where(blind, ZERO_GRADIENT, fault)
        known = {name: state[name] for name in ("fooled", "age", "passes", "peak") if name in state}
        return Found.of(state["row"], image, fault=fault, **known)


def _unless(stays: Tensor, before: State, after: State) -> State:
    return {
        name: value if value is before[name] else select(stays, before[name], value)
        for name, value in after.items()
    }
