"""Keep a batch full: retire each image when it is finished, and give its row to the next."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.geometry import per_image
from robustvit.attacks.losses import log_odds
from robustvit.attacks.randomness import key_of
from robustvit.engine.rows import (
    BAD_GRADIENT,
    BAD_OUTPUT,
    OUT_OF_BOUNDS,
    ZERO_GRADIENT,
    Found,
    Rows,
    is_usable,
)
from robustvit.engine.runner import Runner


class Scheduler:
    """Runs one stepper. With `to_the_end`, as for transfer, a success does not end a row."""

    def __init__(self, attack: Stepper, runner: Runner, precision: str, to_the_end: bool) -> None:
        self.attack, self.runner, self.precision = attack, runner, precision
        self.to_the_end = to_the_end
        self.stops_early = attack.ends_at_success or not (to_the_end or attack.outlasts_success)
        # Nobody asks what the surrogate makes of the final image.
        self.skips_last_point = to_the_end and attack.returns_last

    def run(self, rows: Rows) -> Iterator[Found]:
        waiting, state = rows.chosen, State()
        while len(waiting) or state:
            room = self.runner.batch_size - (len(state["row"]) if state else 0)
            if room > 0 and len(waiting):
                fresh, waiting = self.admit(rows, waiting[:room]), waiting[room:]
                state = {k: torch.cat([state[k], v]) for k, v in fresh.items()} if state else fresh
            else:
                anyone_moves = bool((state["age"] < self.attack.last_age).any())
                state = self.advance(state, self.attack.uses_gradient and anyone_moves)
            finished = state["finished"].cpu()  # the host waits between steps, never inside one
            if finished.any():
                leaving, staying = (
                    mask.nonzero()[:, 0].to(self.runner.device) for mask in (finished, ~finished)
                )
                yield self._retire(state, leaving)
                state = (
                    {key: value[staying] for key, value in state.items()} if len(staying) else {}
                )

    def admit(self, rows: Rows, chosen: Tensor) -> State:
        zeros = torch.zeros_like(chosen)
        state = {
            "row": chosen,
            "clean": rows.clean[chosen],
            "label": rows.label[chosen],
            "key": rows.key[chosen] ^ key_of(self.attack.stream),
            **dict.fromkeys(("age", "passes", "fault"), zeros),
            **dict.fromkeys(("fooled", "finished", "had_gradient"), zeros.bool()),
        }
        state |= self.attack.init(state, rows.logits[chosen])
        if not (self.stops_early or self.skips_last_point):
            state["kept"] = state["clean"]
        if self.attack.starts_clean and rows.gradient is not None:
            logits = rows.logits[chosen]
            loss = log_odds(logits, state["label"])
            return self.move(self.judge(state, logits), loss, rows.gradient[chosen])
        return state

    def advance(self, state: State, with_gradient: bool) -> State:
        """One model pass and one attack step for every row."""
        apart = with_gradient and self.stops_early and self.runner.can_go_apart(self.precision)
        x = state["x"].detach().requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            shown = self.attack.view(x, state)
            logits = self.runner.apart(shown) if apart else self.runner(shown, self.precision)
            loss = self.attack.loss(logits, state)
        judge, move = (
            self.runner.stepping(part, len(x), self.precision) for part in (self.judge, self.move)
        )
        state = judge(state | {"passes": state["passes"] + 1}, logits.detach())
        # On a CPU, looking costs nothing and may save the backward pass.
        if self.runner.device.type == "cpu" and state["finished"].all():
            return state
        wanted = ~state["finished"] if apart else None
        gradient = self.runner.gradient(loss, x, wanted) if with_gradient else state["x"]
        return move(state, loss.detach(), gradient)

    def judge(self, state: State, logits: Tensor) -> State:
        allowed = self.attack.allows(state["x"], state["clean"])
        fault = torch.where(is_usable(logits), state["fault"], BAD_OUTPUT)
        fault = torch.where(allowed, fault, OUT_OF_BOUNDS)
        wrong = (logits.argmax(1) != state["label"]) & (fault == 0)
        fooled = state["fooled"] | wrong
        finished = (fault > 0) | (state["age"] >= self.attack.last_age)
        if self.stops_early:
            finished = finished | fooled
        elif not self.to_the_end:
            finished = finished | self.attack.is_satisfied(logits, state)
        changes = {"fault": fault, "fooled": fooled, "finished": finished}
        if "kept" in state:
            replaces = per_image(wrong & self.attack.improves(state))
            changes["kept"] = torch.where(replaces, state["x"], state["kept"])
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
        changes["x"] = torch.where(per_image(finished), state["x"], changes["x"])
        age = state["age"] + ~finished
        if self.skips_last_point:
            finished = finished | (age >= self.attack.last_age)
        ours = {"age": age, "finished": finished, "fault": fault, "had_gradient": had_gradient}
        return state | changes | ours

    def _retire(self, state: State, leaving: Tensor) -> Found:
        names = ("row", "clean", "fooled", "age", "passes", "fault", "had_gradient")
        row, clean, fooled, age, passes, fault, had_gradient = (state[n][leaving] for n in names)
        image = state.get("kept", state["x"])[leaving]
        if not self.attack.returns_last:
            image = torch.where(per_image(fooled), image, clean)
        fault = torch.where(self.attack.allows(image, clean), fault, OUT_OF_BOUNDS)
        if self.attack.uses_gradient:
            blind = ~had_gradient & ~fooled & (fault == 0) & (age > 0)
            fault = torch.where(blind, ZERO_GRADIENT, fault)
        return Found(row, image, fooled, age, passes, fault)
