"""Open a checkpoint file without running any of it."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from robustvit.errors import RobustvitError, first_line

# torch can list the classes of a zip file only. Files from before torch 1.6 may hold these.
USUAL_CLASSES = (
    "argparse.Namespace",
    "yacs.config.CfgNode",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)
LOADERS = {
    "TorchScript": "torch.jit.load",
    "a torch.export program": "torch.export.load(…).module()",
}


class _Inert:
    """Takes the place of a class or function that a file names, so that none is imported."""

    def __new__(cls, *arguments: object) -> Any:
        # Settings objects are made empty and then filled, and torch fills only an OrderedDict.
        return super().__new__(cls) if arguments else OrderedDict()

    def __setstate__(self, state: object) -> None:
        pass


CONTAINERS: dict[str, Any] = {
    "collections.defaultdict": lambda *_: OrderedDict(),
    "collections.deque": lambda *_: [],
}


def read_file(path: Path) -> Mapping[str, Any]:
    if kind := _program_kind(path):
        raise RobustvitError(
            f"{path} is {kind}, which is code. If you trust it, load it in a function with "
            f"{LOADERS[kind]}, and name that as package.module:function"
        )
    try:
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can raise almost anything
        raise RobustvitError(f"{path} {_cause(error)}") from error
    if not isinstance(content, Mapping):
        raise RobustvitError(f"{path} holds no named weights; save the model's state_dict()")
    return content


def _program_kind(path: Path) -> str | None:
    """A key of `LOADERS`, if the file holds a program beside its weights."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {Path(name).name for name in archive.namelist()}
        if "constants.pkl" in names:
            return "TorchScript"
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "a torch.export program"
    return None


def _unpickle(path: Path) -> Any:
    names: Any = USUAL_CLASSES
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(CONTAINERS.get(name, _Inert), name) for name in names]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _cause(error: Exception) -> str:
    if refused := re.search(r"GLOBAL (\S+)", str(error)):
        return f"holds a pickled {refused[1]}, which could run code; save the state_dict alone"
    if isinstance(error, pickle.UnpicklingError):
        return "is damaged, or was not written by torch.save with its default protocol"
    return f"is damaged or is not a checkpoint: {first_line(error, 80)}"
