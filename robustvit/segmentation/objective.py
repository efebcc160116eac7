"""Cross-entropy on every labelled pixel."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from robustvit.data.image_set import ImageSet
from robustvit.segmentation.annotated import IGNORED, AnnotatedImages
from robustvit.segmentation.metrics import mean_iou, pixel_accuracy, pixel_counts
from robustvit.segmentation.windows import predict
from robustvit.training.loader import Batch
from robustvit.training.objectives.base import Measures, Objective
from robustvit.training.ranks import Ranks


class Segmentation(Objective):
    chosen_by = "mean_iou"

    def forward(self, batch: Batch) -> Measures:  # type: ignore[override]
        each = F.cross_entropy(
            self.model(batch.x),
            batch.label.long(),
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=self.recipe.loss.smoothing,
        )
        # Each image weighs the same, so that ranks and micro-batches change nothing.
        loss = (each.sum((1, 2)) / (batch.label != IGNORED).sum((1, 2)).clamp(min=1)).mean()
        return {"loss": loss, "class_loss": loss}

    def score(
        self, images: ImageSet, ranks: Ranks, batch_size: int, ema: nn.Module | None = None
    ) -> Measures:
        assert isinstance(images, AnnotatedImages)
        classes = len(self.model.classes)
        counts = np.zeros((3, classes), dtype=np.int64)
        self.eval()
        for index in range(ranks.rank, len(images), ranks.world):
            picture, truth = images.example(index)
            counts += pixel_counts(predict(self.model, picture), truth, classes)
        self.train()
        counts = ranks.total(torch.from_numpy(counts)).cpu().numpy()
        figures = {"pixel_accuracy": pixel_accuracy(counts), "mean_iou": mean_iou(counts)}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}
