"""A few successes, kept as pictures so that a report can show them without the model."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from robustvit.utils.files import atomic_write, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    target: str
    cell: str
    image: str
    label: str
    prediction: str
    magnification: float


def example_path(folder: Path, target: str, cell: str) -> Path:
    return folder / "gallery" / f"{digest(target, cell)[:16]}.png"


def save_example(folder: Path, clean: np.ndarray, crafted: np.ndarray, **names: str) -> None:
    """One picture: the clean image, the magnified change and the result. Inputs are C×H×W."""
    magnification = 0.5 / max(float(np.abs(crafted - clean).max()), 1e-6)
    strip = np.concatenate([clean, 0.5 + magnification * (crafted - clean), crafted], axis=2)
    pixels = (strip[:3] * 255).round().astype(np.uint8).transpose(1, 2, 0)
    text = PngImagePlugin.PngInfo()
    text.add_text("robustvit", json.dumps(asdict(Example(**names, magnification=magnification))))
    with atomic_write(example_path(folder, names["target"], names["cell"])) as stream:
        picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
        picture.save(stream, "PNG", pnginfo=text)


def read_example(folder: Path, target: str, cell: str) -> tuple[Example, bytes] | None:
    path = example_path(folder, target, cell)
    if not path.exists():
        return None
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return Example(**json.loads(picture.info["robustvit"])), path.read_bytes()
    except (OSError, KeyError, TypeError, ValueError):
        log.warning("%s is damaged, and is left out of the gallery.", path)
        return None
