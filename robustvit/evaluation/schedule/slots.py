"""A batch of fixed slots. An image's state is written into a slot, and changed there in place."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.backends.base import Backend


class Slots:
    """`advance(state, with_gradient)` gives the state after one step, and changes nothing.

    The steps of a batch of at most `replayable_rows` may be recorded and replayed.
    """

    def __init__(
        self,
        state: State,
        backend: Backend,
        advance: Callable[[State, bool], State],
        replayable_rows: float,
    ) -> None:
        self.backend, self._advance, self._replayable_rows = backend, advance, replayable_rows
        layout = torch.contiguous_format
        self._hold({name: value.clone(memory_format=layout) for name, value in state.items()})

    def _hold(self, state: State) -> None:
        self.state = state
        # Kept on the host. A slot that is not live holds a finished image, which nobody reads.
        self.live = np.ones(len(state["row"]), dtype=bool)
        self._steps: dict[bool, Callable[[], None]] = {}

    def _index(self, slots: np.ndarray) -> Tensor:
        return self.backend.upload(torch.from_numpy(slots))

    def release(self, which: np.ndarray, names: Iterable[str]) -> State:
        """Free the slots of a mask, and return those entries of their state."""
        self.live &= ~which
        index = self._index(np.flatnonzero(which))
        return {name: self.state[name].index_select(0, index) for name in names}

    def fill(self, fresh: State) -> None:
        slots = np.flatnonzero(~self.live)[: len(fresh["row"])]
        self.live[slots] = True
        index = self._index(slots)
        for name, value in fresh.items():
            self.state[name].index_copy_(0, index, value)

    def drop_idle(self) -> None:
        """Shrink the batch to its live slots. If a new shape is costly, only when many are idle."""
        live, size = self.live.sum(), len(self.live)
        limit = size - 1
        if self.backend.has_fixed_shapes:  # a replayed step would also have to be recorded anew
            limit = size // 2 if size <= self._replayable_rows else size * 7 // 8
        if 0 < live <= limit:
            self._hold(self.release(self.live.copy(), self.state))

    def step(self, with_gradient: bool) -> None:
        if with_gradient not in self._steps:
            step = partial(_step_in_place, self.state, self._advance, with_gradient)
            replays = len(self.live) <= self._replayable_rows
            self._steps[with_gradient] = self.backend.replayed(step) if replays else step
        self._steps[with_gradient]()
        state = self.state
        flags = [state["finished"], state["unsure"], state["step"] < state["steps"]]
        self._status = self.backend.download(torch.stack(flags))

    def status(self) -> np.ndarray:
        """After the last step: which live images are finished, unsure, and short of the end."""
        return self._status().numpy() & self.live


def _step_in_place(state: State, advance: Callable[[State, bool], State], gradient: bool) -> None:
    after = advance(state, gradient)
    # An attack may hand one entry on as another, such as `x` as `previous`.
    held = {id(value) for value in state.values()}
    changes = {
        name: value.clone() if id(value) in held else value
        for name, value in after.items()
        if value is not state[name]
    }
    for name, value in changes.items():
        state[name].copy_(value)
