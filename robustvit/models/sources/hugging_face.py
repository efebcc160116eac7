"""A transformers classifier: `hf:OWNER/NAME`, a folder from `save_pretrained`, or the module."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robustvit.config.options import ModelSettings
from robustvit.config.preprocessing import PREPROCESSING_KEYS, Preprocessing
from robustvit.data.labels.classes import classes_for, imagenet_classes, lists_imagenet
from robustvit.errors import RobustvitError, first_line, some_of
from robustvit.models.classifier import Classifier, with_origin
from robustvit.models.importers.image_processor import measured_preprocessing
from robustvit.models.sources.base import SOURCES, Loaded, ModelSource

PREFIX, CONFIG = "hf:", "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@SOURCES.register
class HuggingFaceModel(ModelSource):
    name, priority = "transformers model", 3

    def __init__(self, given: Any) -> None:
        self.given, self.title = given, given if isinstance(given, str) else type(given).__name__
        if not find_spec("transformers"):
            raise RobustvitError(f"{self.title} needs `pip install transformers`")

    @classmethod
    def claims(cls, given: Any) -> bool:
        if isinstance(given, str):
            return given.startswith(PREFIX) or _saved_folder(given) is not None
        # Only a program that has imported the library can hold one of its models.
        library = sys.modules.get("transformers.modeling_utils")
        return library is not None and isinstance(given, library.PreTrainedModel)

    def load(self, settings: ModelSettings) -> Loaded:
        network = _from_pretrained(self.given) if isinstance(self.given, str) else self.given
        config, place = network.config, network.name_or_path
        title = self.title if isinstance(self.given, str) or not place else Path(place).name
        read = _saved_preprocessing(place, _last_change(place)) if place else None
        shape = {"size": getattr(config, "image_size", None)}
        shape |= {"channels": getattr(config, "num_channels", None)}
        shape = {key: value for key, value in shape.items() if value}
        classes = _classes(config)
        origins = with_origin([] if read else PREPROCESSING_KEYS - shape.keys(), "assumed")
        origins |= with_origin([] if classes else ["classes"], "assumed")
        found = Classifier(
            network,
            read or Preprocessing().updated(shape),
            classes or classes_for(config.num_labels) * (config.num_labels > 1),
            title,
            f"transformers' {type(network).__name__}",
            origins=origins,
            is_plain_module=read is None,
        )
        return found, PREPROCESSING_KEYS | {"classes"}


def _saved_folder(given: str) -> Path | None:
    path = Path(given).expanduser()
    folder = path.parent if path.name in (*WEIGHT_FILES, CONFIG) else path
    # timm's folders on the hub have a config.json too, without this key.
    with suppress(OSError, ValueError):
        return folder if b'"model_type"' in (folder / CONFIG).read_bytes() else None
    return None


def _from_pretrained(given: str) -> Any:
    from transformers import AutoModelForImageClassification  # slow to import, and optional

    place = str(_saved_folder(given) or given.removeprefix(PREFIX))
    try:
        with _quiet():
            network, loading = AutoModelForImageClassification.from_pretrained(
                place, trust_remote_code=False, weights_only=True, output_loading_info=True
            )
    except Exception as error:  # the hub client and the loaders raise many kinds
        raise RobustvitError(f"cannot load {given}: {first_line(error)}") from error
    if missing := sorted(k for k in loading["missing_keys"] if "num_batches_tracked" not in k):
        raise RobustvitError(f"{given} is no trained classifier: it lacks {some_of(missing, 3)}")
    return network


def _last_change(place: str) -> float:
    return max((path.stat().st_mtime for path in Path(place).glob("*config.json")), default=0)


@lru_cache(16)  # `robustvit.attack` asks at every call
def _saved_preprocessing(place: str, last_change: float) -> Preprocessing | None:
    """None if no image processor was saved with the model."""
    from transformers import AutoImageProcessor

    try:
        with _quiet():
            processor = AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    except OSError:
        return None
    except ValueError as error:
        raise RobustvitError(
            f"cannot read the image processor of {place}: {first_line(error)}"
        ) from error
    return measured_preprocessing(processor, place)


def _classes(config: Any) -> tuple[str, ...]:
    """Empty where the configuration has only its default names."""
    names = tuple(str(config.id2label[at]) for at in sorted(config.id2label))
    if len(names) == 1 or all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return ()
    if lists_imagenet(names[1:]):  # behind a background class, which the run settles
        return ()
    return imagenet_classes() if lists_imagenet(names) else names


@contextmanager
def _quiet() -> Iterator[None]:
    """What goes wrong is said in one line of ours."""
    from transformers.utils import logging as library

    level, has_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity(logging.ERROR)
    library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(level)
        if has_bars:
            library.enable_progress_bar()
