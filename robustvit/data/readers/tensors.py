"""Arrays or tensors in memory: `(x, y)`, or `x` alone."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from robustvit.data.arrays import images_from_arrays
from robustvit.data.image_set import Splits
from robustvit.data.readers.base import READERS, DataSpec, Reader


@READERS.register
class ArraysInMemory(Reader):
    name = "tensors"

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        is_pair = isinstance(spec.data, tuple | list) and len(spec.data) == 2
        return _is_array(spec.data[0] if is_pair else spec.data)

    def splits(self) -> Splits:
        pixels, labels = (self.spec.data, None) if _is_array(self.spec.data) else self.spec.data
        return {
            "all": partial(
                images_from_arrays, "the arrays", pixels, labels, label_base=self.spec.label_base
            )
        }


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)
