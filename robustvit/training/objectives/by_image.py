"""Objectives whose held-out figures are means over centre crops of the images."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from robustvit.attacks.randomness import key_of
from robustvit.data.image_set import ImageSet
from robustvit.data.stream import chunks
from robustvit.training.objectives.base import Measures, Objective, percent
from robustvit.training.ranks import Ranks
from robustvit.training.splits import labels_for


class ScoredByImage(Objective):
    @abstractmethod
    def measure(self, x: Tensor, label: Tensor, key: Tensor) -> Measures:
        """Figures for one batch of held-out images."""

    @torch.no_grad()
    def score(
        self, images: ImageSet, ranks: Ranks, batch_size: int, ema: nn.Module | None = None
    ) -> Measures:
        model = self.model
        labels = labels_for(images, model.classes)
        mine = np.arange(len(images))[ranks.rank :: ranks.world]
        # A rank without images still has to take part in the sums.
        weight, mine = (1 / len(images), mine) if len(mine) else (0.0, np.arange(1))
        sums: Measures = {}
        self.eval()
        for rows, pixels in chunks(images, mine, model.preprocessing, batch_size):
            x, label = pixels.to(ranks.device), torch.from_numpy(labels[rows]).to(ranks.device)
            key = torch.tensor([key_of("score", row) for row in rows.tolist()], device=ranks.device)
            measures = self.measure(x, label, key)
            if ema is not None and model.classes:
                measures["ema_top1"] = percent(ema(model.normalize(x)).argmax(1) == label)
            for name, value in measures.items():
                sums[name] = sums.get(name, 0) + value.double() * len(rows) * weight
        self.train()
        return {name: ranks.total(value) for name, value in sums.items()}
