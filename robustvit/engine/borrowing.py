"""Use the caller's model in evaluation mode, and give it back as it was."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from robustvit.devices import private_generators
from robustvit.models.classifier import Classifier, device_of
from robustvit.models.shortcuts import is_stock
from robustvit.reaching import reachable

STATE = (Tensor, int, float, list, dict, deque)
TORCHS_OWN = frozenset(vars(nn.Module()))


class Snapshot:
    """All that a pass could change in some modules: tensors, numbers, lists and dictionaries."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Each is where a value is kept, its name, the value itself, and a copy of it.
        self._entries: list[tuple[dict[str, Any], str, Any, Any]] = [
            (holder, name, value, _copied(value))
            for part in dict.fromkeys(chain.from_iterable(module.modules() for module in modules))
            # TorchScript keeps its tensors in objects that are no dictionaries.
            if not isinstance(part, torch.jit.ScriptModule)
            for holder in (part._parameters, part._buffers, vars(part))
            for name, value in holder.items()
            if name not in TORCHS_OWN
            and isinstance(value, STATE)
            and not (isinstance(value, Tensor) and is_lazy(value))
        ]

    def changed(self, tensors_only: bool = False) -> list[str]:
        return [
            name
            for holder, name, _, then in self._entries
            if (isinstance(then, Tensor) or not tensors_only)
            and not _is_unchanged(holder.get(name), then)
        ]

    def restore(self) -> None:
        for holder, name, original, then in self._entries:
            holder[name] = _put_back(original, then)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, deque) else value


def _is_unchanged(now: Any, then: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        if now.is_quantized or now.layout != torch.strided:
            return True
        now = now.detach().cpu()
        return now.shape == then.shape and bool(((now == then) | (now != now)).all())
    if type(now) is type(then) is dict:
        return now.keys() == then.keys() and all(_is_unchanged(now[k], then[k]) for k in now)
    if type(now) is type(then) and type(now) in (list, deque):
        return len(now) == len(then) and all(map(_is_unchanged, now, then))
    return now is then or (isinstance(now, int | float) and type(now) is type(then) and now == then)


def _put_back(original: Any, then: Any) -> Any:
    """The very same object where possible, since the caller may hold it too."""
    if _is_unchanged(original, then):
        return original
    if isinstance(original, Tensor):
        original.data = then.to(original.device)
    else:
        original.clear()
        (original.update if type(original) is dict else original.extend)(then)
    return original


@contextmanager
def borrowed(
    model: Classifier, device: torch.device, spares_counters: bool = True
) -> Iterator[None]:
    """Frozen, in evaluation mode and on `device` for now; as it was afterwards.

    That includes its `hidden_parts`: modules that it calls but keeps in a list, a closure or a
    global, where `eval()` does not reach them. With `spares_counters`, numbers and lists that have
    changed are put back only after an error, or if a tensor has changed too.
    """
    home, known = device_of(model), set(model.modules())
    model.hidden_parts = []
    with ExitStack() as stack:

        def take_in(part: nn.Module, inputs: object) -> None:
            if part not in known:
                known.update(part.modules())
                model.hidden_parts.append(part)
                stack.enter_context(
                    _lent(part, device if device_of(part) == home else None, spares_counters)
                )

        stack.enter_context(_lent(model, device, spares_counters))
        if not is_stock(model.network):
            # A hook shows whatever is called, except through its `forward` directly.
            for part in reachable([model.network]):
                if isinstance(part, nn.Module) and part.training:
                    take_in(part, None)
            shape = (1, model.preprocessing.channels, *model.preprocessing.size)
            with (
                suppress(Exception),  # the probe names what goes wrong
                nn.modules.module.register_module_forward_pre_hook(take_in),
                private_generators(0, device),
                torch.no_grad(),
            ):
                model(torch.rand(shape).to(device))
        yield


@contextmanager
def _lent(module: nn.Module, device: torch.device | None, spares_counters: bool) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    home = device_of(module)
    # The libraries' own layers change nothing in evaluation mode.
    snapshot = Snapshot([] if is_stock(module) else [module])
    has_ended_well = False
    try:
        module.eval().requires_grad_(False).to(device or home)
        yield
        has_ended_well = True
    finally:
        module.to(home)
        # A plain number alone may be the caller's own count of passes.
        if snapshot.changed(tensors_only=has_ended_well and spares_counters):
            snapshot.restore()
        for weight in trainable:
            weight.requires_grad_(True)
        for part, training in modes:
            part.training = training
