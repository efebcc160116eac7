"""Save adversarial images as PNG files that stay inside their bound."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustvit.attacks.base import Attack
from robustvit.data.detect import EXPORT_INDEX
from robustvit.data.folders import FileReader
from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import is_placeholder
from robustvit.devices import usable_cores
from robustvit.engine.jobs import Work
from robustvit.engine.outputs import is_correct
from robustvit.engine.rows import Found
from robustvit.engine.runner import Runner
from robustvit.engine.scoring import top1_and_top5
from robustvit.errors import RobustvitError
from robustvit.files import as_folder_name, as_spreadsheet_text, replacing, write_table, write_text
from robustvit.images import per_image

MAX_WRITERS = 8


def to_bytes(image: Tensor, clean: Tensor, attack: Attack, outward: bool = False) -> Tensor:
    """Whole pixel values, rounded to the nearest or away from the clean image, within the bound."""
    scaled, origin = image * 255, clean * 255
    whole, is_whole = scaled.round(), (scaled - scaled.round()).abs() <= 1e-3
    away, back = (
        torch.where(side, scaled.ceil(), scaled.floor())
        for side in (scaled > origin, scaled <= origin)
    )
    if outward:
        whole = torch.where(is_whole, whole, away)
    if attack.bound is not None and attack.norm == "linf":
        reach = attack.bound * 255 + 1e-4
        whole = whole.clamp((origin - reach).ceil(), (origin + reach).floor())
    whole = whole.clamp(0, 255)
    outside = ~attack.allows(whole / 255, clean)  # an L2 ball is kept by rounding toward its centre
    whole = torch.where(per_image(outside) & ~is_whole, back, whole)
    if (
        attack.bound is not None
        and (attack.ball.length(whole / 255 - clean) > attack.bound + 1e-5).any()
    ):
        raise RobustvitError("no 8-bit image lies within so small a budget of these pixels")
    return whole


def _write_png(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as stream:
        Image.fromarray(pixels).save(stream, "PNG", compress_level=1)


class Export:
    """One folder for each set of crafted images. A set is named by its model and its cell."""

    def __init__(self, root: Path, images: ImageSet) -> None:
        self.root, self.images = root, images
        self._pool = ThreadPoolExecutor(min(usable_cores(), MAX_WRITERS))
        self._writing: list[Future[None]] = []

    def folder(self, name: str) -> Path:
        return self.root / as_folder_name(name)

    def claim(self, sets: dict[str, str]) -> None:
        """`sets` maps each name to a hash of all that decides its pixels."""
        index = self.root / EXPORT_INDEX
        if not index.exists() and any(not p.name.startswith(".") for p in self.root.iterdir()):
            raise RobustvitError(f"--save-adversarial {self.root} is not empty")
        known = json.loads(index.read_text()) if index.exists() else {}
        for name, identity in sets.items():
            if known.setdefault(self.folder(name).name, identity) != identity:
                raise RobustvitError(f"{self.folder(name)} holds another run's images")
        write_text(index, json.dumps(known, indent=2))

    def file_name(self, index: int) -> str:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(self.images.names[index]).stem)
        return f"{index:06d}-{stem[:80]}.png"

    def missing(self, name: str) -> np.ndarray:
        folder = self.folder(name)
        present = {path.name for path in folder.iterdir()} if folder.exists() else set()
        return np.array([self.file_name(i) not in present for i in range(len(self.images))])

    def save(self, names: Sequence[str], work: Work, found: Found) -> None:
        rows, attack = work.source.rows, work.job.attack
        clean, label = rows.clean[found.row], rows.label[found.row]
        whole = to_bytes(found.image, clean, attack)
        # A success just across the boundary, as CW's are, is often rounded back.
        doubtful = found.fooled & (whole - found.image * 255).abs().flatten(1).amax(1).gt(1e-3)
        if not work.job.runs_to_the_end and doubtful.any():
            lost = doubtful.clone()
            lost[doubtful] = is_correct(
                work.source.runner.verdicts(whole[doubtful] / 255), label[doubtful]
            )
            whole[lost] = to_bytes(found.image[lost], clean[lost], attack, outward=True)
        pictures = whole.byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
        self.wait()  # one batch is written while the next is attacked
        places = work.source.index[found.row.cpu().numpy()]
        self._writing = [
            self._pool.submit(_write_png, self.folder(name) / self.file_name(index), pixels)
            for index, pixels in zip(places, pictures, strict=True)
            for name in names
        ]

    def wait(self) -> None:
        """Until every image that was saved is on disk."""
        for writing in self._writing:
            writing.result()

    def finish(
        self, name: str, targets: Sequence[Runner], labels: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """Label a complete set, then score it from its files as a later run would."""
        first, column = targets[0], "label" if self.images.labelled else "clean_prediction"
        texts = [first.classes[label] for label in labels[0]]
        if is_placeholder(first.all_classes):
            column, texts = f"{column}_from_0", [text.removeprefix("#") for text in texts]
        files = [self.file_name(at) for at in range(len(self.images))]
        rows = [
            {"image": file, column: as_spreadsheet_text(text)}
            for file, text in zip(files, texts, strict=True)
        ]
        write_table(self.folder(name) / "labels.csv", rows)

        saved = replace(
            self.images, names=files, reader=FileReader(self.folder(name), files), rows=None
        )
        scores = {
            runner.model.name: top1_and_top5(runner, saved, wanted)[0]
            for runner, wanted in zip(targets, labels, strict=True)
        }
        write_text(self.folder(name) / "top1.json", json.dumps(scores, indent=2))
        return scores
