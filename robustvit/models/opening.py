"""Any stored model as a checkpoint, for tasks that take it apart."""

import logging
from pathlib import Path

from timm.data import ImageNetInfo

from robustvit.errors import RobustvitError
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.description import Description, parse_model, refuse_unused
from robustvit.models.foreign import Foreign, open_checkpoint
from robustvit.models.loading import check_names, load
from robustvit.models.registry import file_of, named_models, timm_name

log = logging.getLogger(__name__)
SWIN_22K_OUTPUTS = 21_841


def open_model(
    given: str | Path, description: Description, refuses_unused: bool = False
) -> tuple[str, Checkpoint]:
    """The name and the checkpoint of a file, a name in checkpoints.yaml or timm:NAME."""
    name, model, own = parse_model(given)
    if not isinstance(model, str | Path):
        raise RobustvitError(
            f"this takes a checkpoint's path or name, not a {type(model).__name__}"
        )
    check_names([given])
    path, entry = Path(model).expanduser(), named_models().get(str(model))
    name = name or (str(model) if entry or not path.is_file() else path.name)
    must_serve = set(own) | set(description if refuses_unused else ())
    if entry and not entry.timm:
        path, description = file_of(str(model), entry), entry.preprocessing | entry.description
    elif entry or not path.is_file():
        refuse_unused(must_serve, name)
        return name, _pretrained(str(model))

    found = open_checkpoint(path, description | own)
    if isinstance(found, Foreign):
        log.info(
            "%s", found.classifier(path).variant(name=name).account
        )  # which checks the weights
        return name, found
    refuse_unused(must_serve, name)
    if timm_name(description.get("arch", found.architecture.name)) != found.architecture.name:
        raise RobustvitError(f"{path} is a {found.architecture.name}; leave out --arch")
    return name, found


def _pretrained(given: str) -> Checkpoint:
    if given not in named_models() and not given.startswith("timm:"):
        raise RobustvitError(f"{given} is a function; this takes a file or a named model")
    model, name = load(given), timm_name(given)
    classes = model.classes
    if len(classes) == SWIN_22K_OUTPUTS and name.startswith("swin"):
        # Swin's authors pick their 1,000 rows by position in this list, not in timm's 22k list.
        classes = tuple(sorted(ImageNetInfo("imagenet-21k-goog").label_names()))[: len(classes)]
    return Checkpoint(model.network.state_dict(), Architecture(name), classes, model.preprocessing)
