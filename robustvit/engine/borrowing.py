"""Use the caller's model in evaluation mode, and give it back as it was."""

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


class Snapshot:
    """All that a pass could change in some modules: their tensors, and their plain numbers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Each is where a value is kept, its name, the value itself, and a copy of it.
        self._entries: list[tuple[Any, str, Any, Any]] = [
            (
                holder,
                name,
                value,
                value.detach().cpu().clone() if isinstance(value, Tensor) else value,
            )
            for part in dict.fromkeys(chain.from_iterable(module.modules() for module in modules))
            # TorchScript keeps its tensors in objects that are no dictionaries.
            if not isinstance(part, torch.jit.ScriptModule)
            for holder in (part._parameters, part._buffers, vars(part))
            for name, value in holder.items()
            if name != "training" and _is_state(value)
        ]

    def changed(self, tensors_only: bool = False) -> list[str]:
        return [
            name
            for holder, name, _, then in self._entries
            if (isinstance(then, Tensor) or not tensors_only)
            and not _is_same(holder.get(name), then)
        ]

    def restore(self) -> None:
        for holder, name, original, then in self._entries:
            if isinstance(original, Tensor) and not _is_same(original, then):
                original.data = then.to(original.device)
            holder[name] = original


def _is_state(value: object) -> bool:
    return not is_lazy(value) if isinstance(value, Tensor) else isinstance(value, int | float)


def _is_same(now: object, then: object) -> bool:
    if not (isinstance(now, Tensor) and isinstance(then, Tensor)):
        return type(now) is type(then) and now == then
    if now.is_quantized or now.layout != torch.strided:
        return True
    now = now.detach().cpu()
    return now.shape == then.shape and bool(((now == then) | (now != now)).all())


@contextmanager
def borrowed(model: Classifier, device: torch.device, keeps_counts: bool = True) -> Iterator[None]:
    """Frozen, in evaluation mode and on `device` for now; as it was afterwards.

    That includes its `hidden_parts`: modules that it calls but keeps in a list, a closure or a
    global, where `eval()` does not reach them. With `keeps_counts`, plain numbers that have changed
    are put back only after an error, or if a tensor has changed too.
    """
    home, known = device_of(model), set(model.modules())
    model.hidden_parts = []
    with ExitStack() as stack:

        def take_in(part: nn.Module, inputs: object) -> None:
            if part not in known:
                known.update(part.modules())
                model.hidden_parts.append(part)
                stack.enter_context(
                    _lent(part, device if device_of(part) == home else None, keeps_counts)
                )

        stack.enter_context(_lent(model, device, keeps_counts))
        if not is_stock(model.network):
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
def _lent(module: nn.Module, device: torch.device | None, keeps_counts: bool) -> Iterator[None]:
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
        if snapshot.changed(tensors_only=has_ended_well and keeps_counts):
            snapshot.restore()
        for weight in trainable:
            weight.requires_grad_(True)
        for part, training in modes:
            part.training = training
