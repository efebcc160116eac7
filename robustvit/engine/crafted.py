"""Keep what a surrogate has crafted, so that another target only has to score it."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from robustvit.attacks.base import Attack, WholeBatch
from robustvit.engine.passes import Pass
from robustvit.engine.rows import Found, Rows
from robustvit.engine.runner import Runner
from robustvit.files import digest
from robustvit.image_cache import ImageCache, Shelf

# Every package whose code can change a crafted pixel.
DECIDING_PACKAGES = ("attacks", "backends", "engine", "models", "threats")
COLUMNS = ("fooled", "age", "passes", "fault")


@cache
def _code_hash() -> str:
    root = Path(__file__).parents[1]
    files = (file for name in DECIDING_PACKAGES for file in sorted((root / name).glob("*.py")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _bytes_of(values: Tensor) -> memoryview:
    return values.cpu().contiguous().numpy().data


class CraftedCache:
    """`surrogates` are the ones whose code and weights a hash can vouch for."""

    def __init__(self, store: ImageCache, surrogates: Sequence[Runner]) -> None:
        self.store, self.surrogates = store, surrogates
        self._identities: dict[tuple[Pass, bool, bool], str] = {}

    def shelf(self, runner: Runner, attack: Attack, title: str) -> Shelf | None:
        """Where this surrogate's images of this attack are kept. None if they cannot be."""
        # Another library's attack depends on its batch, and a user's own on code that may change.
        is_ours = type(attack).__module__.startswith("robustvit.")
        if runner not in self.surrogates or isinstance(attack, WholeBatch) or not is_ours:
            return None
        key = (runner.chosen(True, attack.uses_gradient), runner.compiles, attack.uses_gradient)
        if key not in self._identities:
            self._identities[key] = _identity(runner, attack.uses_gradient)
        return self.store.shelf(digest(self._identities[key], repr(attack))[:24], title)


def _identity(runner: Runner, gradient: bool) -> str:
    """The last bits of the probe's results tell processors, kernels and edited helpers apart."""
    model, chosen = runner.model, runner.chosen(True, gradient)
    results = b"".join(map(_bytes_of, runner.passes.on_probe(chosen, gradient)))
    return digest(
        [model.weights_hash(), str(model.preprocessing), runner.classes],
        [chosen.backend.precision, runner.compiles, hashlib.sha256(results).hexdigest()],
        [_code_hash(), *map(version, ("torch", "timm", "pyautoattack"))],
    )


def image_keys(rows: Rows, pixels: Tensor) -> list[bytes]:
    """Each image's pixels and shape, its label, and the key of its random draws."""
    others = zip(rows.label.tolist(), rows.key.tolist(), strict=True)
    keys = [hashlib.sha256(repr((pixels.shape[1:], other)).encode()) for other in others]
    for key, image in zip(keys, pixels, strict=True):
        key.update(_bytes_of(image))
    return [key.digest()[:16] for key in keys]


def keep(shelf: Shelf, found: Found, clean: Tensor, keys: Sequence[bytes]) -> None:
    # The difference of the bit patterns loses nothing, and has few distinct values.
    change = found.image.contiguous().view(torch.int32) - clean[found.row].view(torch.int32)
    columns = {name: getattr(found, name).cpu().numpy() for name in COLUMNS}
    # As Arrow's bytes, without a copy.
    offsets = np.arange(len(change) + 1) * change[0].nbytes
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(change.contiguous().cpu().numpy())]
    columns["change"] = pa.Array.from_buffers(pa.large_binary(), len(change), buffers)
    shelf.add([keys[row] for row in found.row.tolist()], columns)


def fetch(shelf: Shelf, rows: np.ndarray, clean: Tensor, keys: Sequence[bytes]) -> Iterator[Found]:
    """Those of `rows` that the shelf has."""
    for places, table in shelf.find([keys[row] for row in rows]):
        changes = table["change"].combine_chunks().buffers()[2]
        row, change, *others = (
            torch.tensor(values, device=clean.device)
            for values in (
                rows[places],
                np.frombuffer(changes, np.int32, len(places) * clean[0].numel()),
                *(table[name].to_numpy() for name in COLUMNS),
            )
        )
        bits = clean[row].view(torch.int32)
        image = (bits + change.view(bits.shape)).view(torch.float32)
        yield Found.of(row, image, **dict(zip(COLUMNS, others, strict=True)))
