"""Find the network among all that another program's checkpoint holds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robustvit.errors import RobustvitError, some_of, suggestion
from robustvit.models.importers.recognition import first_and_last_layers
from robustvit.models.importers.stored_normalisation import Normalisation, split_off_normalisations
from robustvit.models.weights import Weights, under

USUAL_KEYS = ("model", "state_dict", "model_state_dict", "net", "current_model_state")
MAX_NESTING = 3
MMPRETRAIN_VIT = {
    r"^backbone\.ln1": "norm",
    r"^backbone\.layers": "blocks",
    r"^backbone\.|^head\.layers\.": "",
    r"\.projection\.": ".proj.",
    r"\.ln(\d)": r".norm\1",
    r"ffn\.layers\.0\.0": "mlp.fc1",
    r"ffn\.layers\.1": "mlp.fc2",
}
# torch.compile, FSDP and activation checkpointing can wrap any block.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
AVERAGED = re.compile(r"(?<![a-zA-Z])(ema|EMA|swa|averaged)|Ema")
# Beside a network, but no part of what it computes.
BOOKKEEPING = re.compile(
    r"criterion|loss|metric|accuracy|class_weight|\b(n_averaged|num_updates|initted|step|decay)$"
)


@dataclass(frozen=True)
class Stored:
    """One network of a file. `key` is the way to it, such as `state_dict.model`."""

    key: str
    weights: Weights
    is_ema: bool
    # The tensors of the same state dict that belong to no network.
    beside: tuple[str, ...]
    # What the layers in front of it normalise with.
    normalisations: list[Normalisation]


def find_network(
    content: Mapping[str, Any], path: Path, ema: bool, wanted: str | None
) -> tuple[Stored, list[str]]:
    """The network that is meant, and the names of the weights that it leaves unused."""
    stored = list(_networks(content))
    if not stored:
        if any(hasattr(value, "_modules") for value in (content, *content.values())):
            raise RobustvitError(
                f"{path} holds a whole pickled model, which could run code; save its state_dict()"
            )
        raise RobustvitError(f"{path} has no weights, only {some_of(content) or 'nothing'}")
    chosen = _by_key(stored, wanted, path) if wanted else _by_kind(stored, ema, path)
    if ema and not chosen.is_ema:
        raise RobustvitError(f"{chosen.key} of {path} is no EMA; leave out --ema or --weights-key")
    if not wanted and (doubtful := [k for k in chosen.beside if not BOOKKEEPING.search(k)]):
        raise RobustvitError(
            f"{path} has tensors beside its network that may change the outputs: "
            f"{some_of(doubtful)}. --weights-key {chosen.key} takes the network alone, "
            "and --mean and --std give it a normalisation"
        )
    return chosen, [*(other.key for other in stored if other is not chosen), *chosen.beside]


def _by_key(stored: list[Stored], wanted: str, path: Path) -> Stored:
    found = [s for s in stored if s.key == wanted] or [
        s for s in stored if f".{wanted}." in f".{s.key}."
    ]
    if len(found) != 1:
        hint = suggestion(wanted, (s.key for s in found or stored))
        raise RobustvitError(f"{wanted} names {len(found)} of the networks in {path}; {hint}")
    return found[0]


def _by_kind(stored: list[Stored], ema: bool, path: Path) -> Stored:
    found = [s for s in stored if s.is_ema == ema]
    if not found:
        problem = "no EMA weights" if ema else "only EMA weights; take them with --ema"
        raise RobustvitError(f"{path} has {problem}")
    found = [s for s in found if s.key.split(".")[0] in USUAL_KEYS] or found
    if not all(_are_equal(found[0].weights, other.weights) for other in found[1:]):
        keys = some_of(s.key for s in found)
        raise RobustvitError(
            f"{path} holds several networks ({keys}); choose with --weights-key, "
            "or with ::weights-key=KEY after the file's name"
        )
    return found[0]


def _are_equal(ours: Weights, theirs: Weights) -> bool:
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def _networks(content: Mapping[str, Any]) -> Iterator[Stored]:
    for keys, tensors in _state_dicts(content, ()):
        # Lightning's WeightAveraging puts the average where the plain weights usually are.
        is_swapped = keys == ("state_dict",) and "current_model_state" in content
        tensors, normalisations = split_off_normalisations(_from_mmpretrain(tensors))
        roots = _roots(tensors)
        beside = tuple(name for name in tensors if not name.startswith(tuple(roots)))
        for root in roots:
            key = ".".join((*keys, root)).strip(".")
            weights = _with_timms_names(under(tensors, root))
            is_ema = is_swapped or bool(AVERAGED.search(key))
            yield Stored(key, weights, is_ema, beside, normalisations)


def _state_dicts(
    content: Mapping[Any, Any], keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Weights]]:
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {WRAPPERS.sub("", k): v for k, v in named.items() if isinstance(v, Tensor)}
    if any(name.endswith("weight") and value.ndim > 1 for name, value in tensors.items()):
        yield keys, tensors
    for key, value in named.items():
        if isinstance(value, Mapping) and len(keys) < MAX_NESTING:
            yield from _state_dicts(value, (*keys, key))


def _roots(tensors: Weights) -> list[str]:
    """The outermost prefixes under which a network's first and last layer both lie."""
    ends = set(first_and_last_layers().values())
    prefixes = {name[: dot.end()] for name in tensors for dot in re.finditer(r"^|\.", name)}
    roots: list[str] = []
    for prefix in sorted(prefixes):
        if not prefix.startswith(tuple(roots)) and any(
            prefix + first in tensors and prefix + last in tensors for first, last in ends
        ):
            roots.append(prefix)
    # With one of those layers missing, loading will name it.
    return roots or ["module." if all(name.startswith("module.") for name in tensors) else ""]


def _from_mmpretrain(tensors: Weights) -> Weights:
    """It keeps a ResNet or a ViT as a backbone and a head, and renames a ViT's parts."""
    if "head.fc.weight" in tensors and "backbone.layer1.0.conv1.weight" in tensors:
        names = {r"^backbone\.|^head\.(?=fc)": ""}
    elif (
        "backbone.patch_embed.projection.weight" in tensors and "head.layers.head.weight" in tensors
    ):
        names = MMPRETRAIN_VIT
    else:
        return tensors
    for old, new in names.items():
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    return tensors


def _with_timms_names(weights: Weights) -> Weights:
    """Swin's authors end a stage with its downsampling, where timm begins the next with it.

    timm's own `checkpoint_filter_fn` needs the network, which is not known yet, and it resizes
    tensors that do not fit, which would hide a wrong --arch.
    """
    if not any(name.endswith("relative_position_bias_table") for name in weights):
        return weights
    if "layers.0.downsample.reduction.weight" not in weights:
        return weights

    def renamed(name: str) -> str:
        name = re.sub(r"(?<=^layers\.)\d+(?=\.downsample)", lambda n: str(int(n[0]) + 1), name)
        return re.sub(r"^head\.", "head.fc.", name)

    derived = ("relative_position_index", "attn_mask")  # timm computes these from the window
    return {renamed(name): value for name, value in weights.items() if not name.endswith(derived)}
