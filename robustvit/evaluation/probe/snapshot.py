"""Note a model's state, to see whether a pass changes it and to put it back."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

STATE = (Tensor, int, float, list, dict, deque)
TORCHS_OWN = frozenset(vars(nn.Module()))


class Snapshot:
    """All that a pass could change in some modules: tensors, numbers, lists and dictionaries."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._entries: list[tuple[dict[str, Any], str, _Saved]] = [
            (holder, name, _Saved(value))
            for part in dict.fromkeys(chain.from_iterable(module.modules() for module in modules))
            # TorchScript keeps its tensors in objects that are no dictionaries.
            if not isinstance(part, torch.jit.ScriptModule)
            for holder in (part._parameters, part._buffers, vars(part))
            for name, value in holder.items()
            if name not in TORCHS_OWN and isinstance(value, STATE)
        ]

    def changed(self, tensors_only: bool = False) -> list[str]:
        return [
            name
            for holder, name, saved in self._entries
            if (saved.copy is not None or not tensors_only) and not saved.matches(holder.get(name))
        ]

    def restore(self) -> None:
        for holder, name, saved in self._entries:
            holder[name] = saved.restored()


class _Saved:
    """A value, with a copy of what it holds."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        is_copied = is_dense and not (is_lazy(value) or value.is_quantized or value.is_meta)
        self.copy = value.detach().cpu().clone() if is_copied else None
        self.items = {key: _Saved(item) for key, item in _items(value).items()}

    def matches(self, now: Any) -> bool:
        if self.copy is not None and isinstance(now, Tensor):
            now = now.detach().cpu()
            return now.shape == self.copy.shape and bool(((now == self.copy) | (now != now)).all())
        if isinstance(now, list | dict | deque):
            items = _items(now)
            same_keys = items.keys() == self.items.keys()
            return same_keys and all(self.items[key].matches(item) for key, item in items.items())
        if isinstance(now, Tensor):
            return isinstance(self.value, Tensor)
        is_number = isinstance(now, int | float) and isinstance(self.value, int | float)
        return now is self.value or (is_number and now == self.value)

    def restored(self) -> Any:
        """The very same object as it was, since the caller may hold it too."""
        value = self.value
        if self.matches(value):
            return value
        if self.copy is not None:
            value.data = self.copy.to(value.device)
            return value
        items = {key: saved.restored() for key, saved in self.items.items()}
        value.clear()
        if isinstance(value, dict):
            value.update(items)
        else:
            value.extend(items.values())
        return value


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | deque) else {}
