"""A plain function from a batch of images to scores or labels, in numpy or in torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustvit.config.options import ModelSettings
from robustvit.models.outputs import UnusableOutput
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource
from robustvit.models.sources.module import from_module


@SOURCES.register
class PlainFunction(ModelSource):
    name, priority = "plain function", 0

    def __init__(self, given: Callable[..., Any]) -> None:
        self.given = given
        self.title = getattr(given, "__name__", type(given).__name__).strip("<>")

    @classmethod
    def claims(cls, given: Any) -> bool:
        return callable(given) and not isinstance(given, nn.Module | type)

    def load(self, settings: ModelSettings) -> Loaded:
        return from_module(FunctionModule(self.given), self.title, "a plain function")


def _as_it_is(x: Tensor) -> Tensor:
    return x


def _as_array(x: Tensor) -> np.ndarray:
    return x.detach().cpu().contiguous().numpy()


def _passes_gradients(output: Any) -> bool:
    return not isinstance(output, np.ndarray | np.generic) and not (
        isinstance(output, list) and not any(isinstance(part, Tensor) for part in output)
    )


class FunctionModule(nn.Module):
    """Calls `function` with a tensor, or with a numpy array if it fails on a tensor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self._as_input: Callable[[Tensor], Any] | None = None

    def forward(self, x: Tensor) -> Any:
        if self._as_input is None:
            self._as_input = self._input_form(x.detach())
        output = self.function(self._as_input(x.clone()))  # it may write to its input
        if _passes_gradients(output):
            if isinstance(output, list) and all(getattr(row, "ndim", 0) == 1 for row in output):
                output = torch.stack(output)  # a row for each image
            return output.to(x.device) if isinstance(output, Tensor) else output
        if (array := np.asarray(output)).dtype.kind in "SU":
            raise UnusableOutput("returns names; return each class's index, or the scores")
        if array.size == len(x) and not (array % 1).any():  # scikit-learn may give 3.0 for 3
            array = array.astype(np.int64)
        return torch.tensor(array, device=x.device)

    def _input_form(self, x: Tensor) -> Callable[[Tensor], Any]:
        try:
            output = self.function(x.clone())
        except Exception as on_tensor:  # the user's code, which may only know numpy
            try:
                self.function(_as_array(x.clone()))
            except Exception as on_array:
                # The complaint that is not about the kind of array says more.
                raise (on_array if "Tensor" in str(on_tensor) else on_tensor) from None
            return _as_array
        return _as_it_is if _passes_gradients(output) else Tensor.detach
