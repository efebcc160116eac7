"""Keep a batch full: retire each image when it is finished, and give its slot to the next."""

from collections.abc import Callable, Iterator

import torch

from robustvit.attacks.base import Route, State, Stepper
from robustvit.attacks.losses import margin
from robustvit.engine.expectation import handicapped
from robustvit.engine.rows import Found, Rows
from robustvit.engine.runner import Runner
from robustvit.engine.slots import Slots
from robustvit.engine.transitions import Transitions

# For a batch. A larger one keeps a GPU busy for longer than the host takes to launch its kernels.
MAX_FLOPS_FOR_REPLAYING = 2.5e12


class Scheduler:
    """Runs one stepper, in reduced precision if `reduced`. `to_the_end` is for transfer.

    Without a `route`, it sees the model's own outputs and gradient, whatever they are worth.
    """

    def __init__(
        self,
        attack: Stepper,
        runner: Runner,
        reduced: bool,
        to_the_end: bool,
        route: Route | None = None,
    ) -> None:
        self.attack, self.runner, self.to_the_end, self.route = attack, runner, to_the_end, route
        plain = runner.chosen(reduced, attack.uses_gradient)
        self.chosen, self._reference = (
            runner.searching(each, route, attack.uses_gradient)
            for each in (plain, runner.passes.reference)
        )
        self.backend, self.size = self.chosen.backend, runner.slots(reduced, attack.uses_gradient)
        self.transitions = Transitions(
            attack, to_the_end, self.backend.is_reduced, runner.is_random
        )
        compiles = runner.compiles and self.chosen is plain
        self._twin = self.transitions.for_compiling(runner.device) if compiles else None

    @property
    def _replayable_rows(self) -> float:
        profile = self.runner.profile
        return MAX_FLOPS_FOR_REPLAYING / max(profile.flops, 1) if profile.is_stock else 0

    def run(self, rows: Rows) -> Iterator[Found]:
        transitions = self.transitions
        # A user's own code may jump where the libraries' layers are smooth.
        check_all = not self.runner.profile.is_stock

        def admit(which: slice) -> State:
            return transitions.admit(rows, rows.chosen[which], check_all)

        moves = self.attack.last_age > transitions.starts_moved(rows)
        if transitions.skips_last_point and not moves:
            for start in range(0, len(rows.chosen), self.size):
                yield transitions.retire(admit(slice(start, start + self.size)))
            return
        doubted: list[State] = []
        for found in self._work(admit, len(rows.chosen), moves, doubted):
            yield found
            if sum(len(state["row"]) for state in doubted) >= self.size:
                yield from self._decide(doubted)
        if doubted:
            yield from self._decide(doubted)

    def _decide(self, doubted: list[State]) -> Iterator[Found]:
        """fp32 judges the doubted points, and goes on with the images that they do not finish."""
        state = {name: torch.cat([part[name] for part in doubted]) for name in doubted[0]}
        doubted.clear()
        exact = Scheduler(self.attack, self.runner, False, self.to_the_end, self.route)
        state, logits = exact.transitions.reopened(state), self.runner.verdicts(state["x"])
        gap = margin(logits, state["label"])
        self.runner.check_rounding(gap, state["rounded_margin"], state["band"])
        judged = exact.transitions.observe(state, logits, self.attack.loss(logits, state))
        done = judged["finished"]
        yield exact.transitions.retire(judged)[done]
        left = {name: value[~done] for name, value in state.items()}
        yield from exact._work(
            lambda which: {name: value[which] for name, value in left.items()},
            len(left["row"]),
            True,
            [],
        )

    def _work(
        self, admit: Callable[[slice], State], count: int, moves: bool, doubted: list[State]
    ) -> Iterator[Found]:
        """Run `count` images, of which `moves` says whether a new one has a step to take.

        The lanes take turns. While the host reads and refills one, the device runs the other.
        """
        lanes: list[Slots] = []
        started = 0
        while started < count and len(lanes) < self.backend.lanes:
            state = admit(slice(started, started := min(started + self.size, count)))
            lanes.append(Slots(state, self.backend, self.advance, self._replayable_rows))
            lanes[-1].step(self.attack.uses_gradient and moves)
        while lanes:
            slots = lanes.pop(0)
            finished, in_doubt, unspent = slots.status()
            if in_doubt.any():
                doubted.append(slots.release(in_doubt, slots.state))
            leaving = None
            if finished.any():
                leaving = slots.release(finished & ~in_doubt, self.transitions.retired_entries)
            anyone_moves = bool((unspent & ~finished).any())
            if room := min(int((~slots.live).sum()), count - started):
                slots.fill(admit(slice(started, started := started + room)))
                anyone_moves |= moves
            slots.drop_idle()
            if slots.live.any():
                slots.step(self.attack.uses_gradient and anyone_moves)
                lanes.append(slots)
            if leaving:
                yield self.transitions.retire(leaving)

    def advance(self, state: State, with_gradient: bool) -> State:
        """One model pass and one attack step for every row."""
        x = state["x"].detach().requires_grad_(with_gradient)
        # Only the full batch is worth compiling.
        twin = self._twin if len(x) == self.size else None
        is_small = len(x) * self.runner.profile.flops < self.backend.min_batch_flops
        chosen = self._reference if is_small and not self.backend.is_reduced else self.chosen
        with torch.set_grad_enabled(with_gradient):
            logits = self.runner(self.attack.view(x, state), chosen, compiled=bool(twin))
            logits = handicapped(logits, state["label"], state.get("handicap"))
            loss = self.attack.loss(logits, state)
        observe, move = (
            self.backend.compiled(part) if twin else part
            for part in (Transitions.observe, Transitions.move)
        )
        state = observe(twin or self.transitions, state, logits.detach(), loss.detach())
        if self.attack.uses_gradient and not with_gradient:  # every image was at its last point
            return state
        # Without fixed shapes, looking costs nothing and may save the backward pass.
        if not self.backend.has_fixed_shapes and state["finished"].all():
            return state
        gradient = self.runner.gradient(loss, x, ~state["finished"]) if with_gradient else x
        if self.route and with_gradient and not self.backend.is_reduced:
            gradient = gradient.nan_to_num(0)  # an adaptive attack follows what is left of it
        return move(twin or self.transitions, state, loss.detach(), gradient)
