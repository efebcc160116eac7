"""Read weights without running code, and load them whole or not at all."""

import argparse
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.models import swin_transformer
from torch import Tensor, nn

from robustvit.errors import RobustvitError, first_line, some_of

# Training scripts store their settings as these. The real CfgNode cannot be allow-listed.
HARMLESS: list[Any] = [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]
WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "net")
EMA_KEYS = ("model_ema", "state_dict_ema")
Weights = dict[str, Tensor]


def read_file(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise almost anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise RobustvitError(
                f"{path} holds a pickled {refused[1]}, which could run code; "
                "save the state_dict alone"
            ) from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f": {first_line(error, 80)}"
        raise RobustvitError(f"{path} is damaged or is not a checkpoint{cause}") from error
    if not isinstance(content, Mapping):
        raise RobustvitError(f"{path} holds a {type(content).__name__}, not named weights")
    return content


def find_weights(content: Mapping[str, Any], path: Path, ema: bool = False) -> Weights:
    """The tensors of another program's checkpoint, without the prefixes that wrappers add."""
    keys = EMA_KEYS if ema else WEIGHT_KEYS
    present = (content[key] for key in keys if isinstance(content.get(key), Mapping))
    found = next(present, {} if ema else content)
    if not found or not all(isinstance(value, Tensor) for value in found.values()):
        raise RobustvitError(
            f"{path} has no weights under {some_of(keys)}: it has {some_of(content)}"
        )
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in found.items()}


def load_weights(network: nn.Module, weights: Weights, source: object) -> None:
    if isinstance(network, swin_transformer.SwinTransformer) and "head.weight" in weights:
        weights = swin_transformer.checkpoint_filter_fn(weights, network)  # Microsoft's names
    wanted = network.state_dict()
    # Files from before torch counted BatchNorm's batches lack that count, which inference ignores.
    missing = [k for k in wanted if k not in weights and not k.endswith("num_batches_tracked")]
    faults = {
        "missing": missing,
        "unexpected": [key for key in weights if key not in wanted],
        "of the wrong shape": [
            f"{key} {tuple(weights[key].shape)} instead of {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
        "not finite": [key for key, value in weights.items() if not value.isfinite().all()],
    }
    found = [f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys]
    if found:
        raise RobustvitError(f"{source} does not fit its architecture. Tensors {'; '.join(found)}")
    network.load_state_dict(weights, strict=False)
