"""Keep a batch full: retire each image when it is finished, and give its slot to the next."""

from collections.abc import Callable, Iterator

import torch

from robustvit.attacks.base import NOT_COMPUTED, State, Stepper
from robustvit.attacks.losses import margin
from robustvit.attacks.multi_round import PLAIN, Route
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.schedule.attack_result import AttackResult
from robustvit.evaluation.schedule.clean_batch import CleanBatch
from robustvit.evaluation.schedule.slots import Slots
from robustvit.evaluation.schedule.transitions import Transitions
from robustvit.evaluation.verify.random_models import with_offset

# For a batch. A larger one keeps a GPU busy for longer than the host takes to launch its kernels.
MAX_FLOPS_FOR_REPLAYING = 2.5e12


class Scheduler:
    """Runs one stepper on one model.

    Args:
        reduced: Search in reduced precision. Images near the boundary then go on in fp32.
        to_the_end: Go on past the first mistake, as for transfer.
        route: Where the gradient comes from.
    """

    def __init__(
        self,
        attack: Stepper,
        model: PreparedModel,
        reduced: bool,
        to_the_end: bool,
        route: Route = PLAIN,
    ) -> None:
        self.attack, self.model, self.to_the_end, self.route = attack, model, to_the_end, route
        plain = model.passes.select(reduced, attack.uses_gradient)
        self.chosen, self._reference = (
            model.gradients.for_search(each, route, attack.uses_gradient)
            for each in (plain, model.passes.reference)
        )
        if attack.damps_tokens:
            self.chosen, self._reference = map(model.passes.damped, (self.chosen, self._reference))
        self.backend, self.size = self.chosen.backend, model.slots(reduced, attack.uses_gradient)
        self.transitions = Transitions(attack, to_the_end, self.backend.is_reduced, model.is_random)
        compiles = model.passes.compiles and self.chosen is plain
        self._compilable = self.transitions.for_compiling(model.device) if compiles else None

    @property
    def _replayable_rows(self) -> float:
        profile = self.model.profile
        return MAX_FLOPS_FOR_REPLAYING / max(profile.flops, 1) if profile.is_library_model else 0

    def run(self, batch: CleanBatch) -> Iterator[AttackResult]:
        transitions = self.transitions
        # A user's own code may jump where the libraries' layers are smooth.
        check_all = not self.model.profile.is_library_model

        def admit(which: slice) -> State:
            return transitions.admit(batch, batch.chosen[which], check_all)

        moves = self.attack.total_steps > transitions.starts_moved(batch)
        if transitions.skips_last_point and not moves:
            for start in range(0, len(batch.chosen), self.size):
                yield transitions.retire(admit(slice(start, start + self.size)))
            return
        unsure: list[State] = []
        for result in self._run_lanes(admit, len(batch.chosen), moves, unsure):
            yield result
            if sum(len(state["row"]) for state in unsure) >= self.size:
                yield from self._decide_in_fp32(unsure)
        if unsure:
            yield from self._decide_in_fp32(unsure)

    def _decide_in_fp32(self, unsure: list[State]) -> Iterator[AttackResult]:
        """fp32 judges the unsure points, and goes on with the images that they do not finish."""
        state = {name: torch.cat([part[name] for part in unsure]) for name in unsure[0]}
        unsure.clear()
        exact = Scheduler(self.attack, self.model, False, self.to_the_end, self.route)
        state, logits = exact.transitions.reopened(state), self.model.logits(state["x"])
        gap = margin(logits, state["label"])
        self.model.passes.check_rounding(gap, state["rounded_margin"], state["band"])
        judged = exact.transitions.observe(state, logits, self.attack.loss(logits, state))
        done = judged["finished"]
        yield exact.transitions.retire(judged)[done]
        left = (~done).nonzero()[:, 0]

        def admit(which: slice) -> State:
            return {name: value[left[which]] for name, value in state.items()}

        yield from exact._run_lanes(admit, len(left), moves=True, unsure=[])

    def _run_lanes(
        self, admit: Callable[[slice], State], count: int, moves: bool, unsure: list[State]
    ) -> Iterator[AttackResult]:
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
            finished, is_unsure, has_steps_left = slots.status()
            if is_unsure.any():
                unsure.append(slots.release(is_unsure, slots.state))
            leaving = None
            if finished.any():
                leaving = slots.release(finished & ~is_unsure, self.transitions.retired_entries)
            anyone_moves = bool((has_steps_left & ~finished).any())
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
        compilable = self._compilable if len(x) == self.size else None
        is_small = len(x) * self.model.profile.flops < self.backend.min_batch_flops
        chosen = self._reference if is_small and not self.backend.is_reduced else self.chosen
        with torch.set_grad_enabled(with_gradient):
            logits = self.model(self.attack.view(x, state), chosen, compiled=bool(compilable))
            logits = with_offset(logits, state["label"], state.get("offset"))
            loss = self.attack.loss(logits, state)
        observe, move = (
            self.backend.compiled(part) if compilable else part
            for part in (Transitions.observe, Transitions.move)
        )
        state = observe(compilable or self.transitions, state, logits.detach(), loss.detach())
        if self.attack.uses_gradient and not with_gradient:  # every image was at its last point
            return state
        # Without fixed shapes, looking costs nothing and may save the backward pass.
        if not self.backend.has_fixed_shapes and state["finished"].all():
            return state
        gradient = (
            self.model.gradient(loss, x, ~state["finished"]) if with_gradient else NOT_COMPUTED
        )
        if self.route != PLAIN and with_gradient and not self.backend.is_reduced:
            gradient = gradient.nan_to_num(0)  # an adaptive attack follows what is left of it
        return move(compilable or self.transitions, state, loss.detach(), gradient)
