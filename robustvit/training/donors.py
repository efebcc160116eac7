"""Weights that training starts from, and how they pass into a new network."""

import logging
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo
from timm.layers import resample_abs_pos_embed
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn

from robustvit.errors import RobustvitError
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.description import Description, parse_model, refuse_unused
from robustvit.models.foreign import Foreign, open_checkpoint
from robustvit.models.loading import load
from robustvit.models.registry import file_of, named_models, timm_name
from robustvit.models.weights import load_weights

log = logging.getLogger(__name__)
SWIN_22K_OUTPUTS = 21_841


def open_donor(given: str | Path, description: Description) -> Checkpoint:
    """`given` is a file, a name in checkpoints.yaml or timm:NAME."""
    _, model, own = parse_model(given)
    path, entry = Path(model).expanduser(), named_models().get(str(model))
    description = description | own
    if entry and not entry.timm:
        path, description = (
            file_of(str(model), entry),
            entry.preprocessing | entry.description | own,
        )
    if not path.is_file():
        refuse_unused(set(own), str(model))
        return _pretrained(str(model))
    donor = open_checkpoint(path, description)
    if donor.architecture.nested_pair:
        raise RobustvitError(f"{path} holds two networks, and cannot start a run")
    if isinstance(donor, Foreign):
        load_weights(donor.architecture.build(), donor.model, path)  # only to check them
        log.info("%s: %s; %s.", path.name, donor.account, donor.preprocessing)
        return donor
    refuse_unused(set(own), path.name)
    if timm_name(description.get("arch", donor.architecture.name)) != donor.architecture.name:
        raise RobustvitError(f"{path} is a {donor.architecture.name}; leave out --arch")
    return donor


def _pretrained(given: str) -> Checkpoint:
    if given not in named_models() and not given.startswith("timm:"):
        raise RobustvitError(f"--init {given} is neither a file nor a named model")
    model, name = load(given), timm_name(given)
    classes = model.classes
    if len(classes) == SWIN_22K_OUTPUTS and name.startswith("swin"):
        # Swin's authors pick their 1,000 rows by position in this list, not in timm's 22k list.
        classes = tuple(sorted(ImageNetInfo("imagenet-21k-goog").label_names()))[: len(classes)]
    return Checkpoint(model.network.state_dict(), Architecture(name), classes, model.preprocessing)


def inherit(network: Any, classes: tuple[str, ...], donor: Checkpoint) -> None:
    """Copy the backbone, resize its positions, and keep the head's rows for known classes."""
    head = network.get_classifier()
    prefix = next(name for name, part in network.named_modules() if part is head) + "."
    weights = {key: value for key, value in donor.model.items() if not key.startswith(prefix)}
    if "pos_embed" in weights and weights["pos_embed"].shape != network.pos_embed.shape:
        patch = network.patch_embed.patch_size
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"],
            list(network.patch_embed.grid_size),
            [side // step for side, step in zip(donor.preprocessing.size, patch, strict=True)],
            num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
        )
    if isinstance(network, SwinTransformer):  # a small input shrinks its windows' bias tables
        weights = checkpoint_filter_fn(weights, network)
    row_of = {name: row for row, name in enumerate(donor.classes)}
    known = [at for at, name in enumerate(classes) if name in row_of]
    for key, fresh in head.state_dict().items():
        rows = weights[prefix + key] = fresh.clone()
        if known:
            rows[known] = donor.model[prefix + key][[row_of[classes[at]] for at in known]]
    load_weights(network, weights, "the starting weights")
    log.info(
        "The starting weights know %d of the %d classes; the rest start anew.",
        len(known),
        len(classes),
    )
