"""Use the caller's model in evaluation mode, and give it back as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import nn

from robustvit.evaluation.probe.snapshot import Snapshot
from robustvit.models.classifier import Classifier, device_of
from robustvit.models.shortcuts import is_library_model
from robustvit.utils.devices import private_generators
from robustvit.utils.user_code import reachable


@contextmanager
def eval_mode(
    model: Classifier, device: torch.device, keep_counters: bool = True
) -> Iterator[None]:
    """Freeze `model`, and put it in evaluation mode and on `device`, until the block ends.

    That includes its `hidden_parts`: modules that it calls but keeps in a list, a closure or a
    global, where `eval()` does not reach them. With `keep_counters`, numbers and lists that have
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
                    _frozen(part, device if device_of(part) == home else None, keep_counters)
                )

        stack.enter_context(_frozen(model, device, keep_counters))
        if not is_library_model(model.network):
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
def _frozen(module: nn.Module, device: torch.device | None, keep_counters: bool) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    home = device_of(module)
    # The libraries' own layers change nothing in evaluation mode.
    snapshot = Snapshot([] if is_library_model(module) else [module])
    has_ended_well = False
    try:
        module.eval().requires_grad_(False).to(device or home)
        yield
        has_ended_well = True
    finally:
        module.to(home)
        # A number or a list alone may be the caller's own record of the passes.
        if snapshot.changed(tensors_only=has_ended_well and keep_counters):
            snapshot.restore()
        for weight in trainable:
            weight.requires_grad_(True)
        for part, training in modes:
            part.training = training
