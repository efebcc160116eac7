"""Stage 2 of Nested Co-teaching (Chen et al., 2021): each net picks its peer's training images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.models.nested import nested_logits
from robustvit.models.timm_internals import features
from robustvit.training.loader import Batch
from robustvit.training.objectives.base import Measures, percent
from robustvit.training.objectives.by_image import ScoredByImage

# The authors' scale of 100 is for 384 features. Other widths keep the proportion.
NESTED_SCALE = 100 / 384
PENALTY_PER_FEATURE = 1e-3  # in points of accuracy


def kept_count_odds(width: int) -> Tensor:
    """The odds of keeping the first 1, 2, … `width` features."""
    return torch.exp(-((torch.arange(1, width + 1) / (NESTED_SCALE * width)) ** 2))


class CoTeaching(ScoredByImage):
    validates_first = prepares_whole_batch = True

    @property
    def _kept(self) -> Any:
        return self.model.network.kept_features

    def prepare(self, batch: Batch, step_key: int, progress: float) -> tuple[Any, ...]:
        self.eval()
        picks = []
        halves = torch.arange(len(batch), device=batch.x.device).chunk(2)
        for net, rows in zip(self.nets, halves, strict=True):
            with torch.no_grad():
                found = features(net, self.model.normalize(batch.x[rows]), self.run_blocks)
                logits = nested_logits(net, found, self._kept).float()
            loss = F.cross_entropy(logits, batch.label[rows], reduction="none")
            trusted = max(int(len(rows) * (1 - self.recipe.loss.forget_rate)), 1)
            picks.append(batch[rows[loss.argsort()[:trusted]]])
        self.train()
        odds = kept_count_odds(self.nets[0].num_features)
        generator = torch.Generator().manual_seed(step_key)
        kept = 1 + torch.multinomial(odds, 2, replacement=True, generator=generator)
        return picks[1], picks[0], kept.to(batch.x.device)

    def forward(self, first: Batch, second: Batch, kept: Tensor) -> Measures:  # type: ignore[override]
        each = []
        for at, batch in enumerate((first, second)):
            found, jigsaw = self.both_flows(at, batch.x, batch.key)
            logits = nested_logits(self.nets[at], found, kept[at]).float()
            each.append(self.with_jigsaw(F.cross_entropy(logits, batch.target), jigsaw))
        return {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}

    def measure(self, x: Tensor, label: Tensor, key: Tensor) -> Measures:
        # A running sum over the features gives the pair's logits for every count at once.
        logits: Any = 0
        for net in self.nets:
            pooled = net.forward_head(features(net, self.model.normalize(x)), pre_logits=True)
            head = net.get_classifier()
            logits = logits + (pooled[:, :, None] * head.weight.T).cumsum(1) + head.bias
        by_count = 100 * (logits.argmax(2) == label[:, None]).float().mean(0)
        return {"top1": percent(logits[:, self._kept - 1].argmax(1) == label), "by_count": by_count}

    def tune(self, measures: Measures) -> Measures:
        by_count = measures["by_count"]
        counts = torch.arange(1, len(by_count) + 1, device=by_count.device)
        best = (by_count - PENALTY_PER_FEATURE * counts).argmax()
        self._kept.copy_(counts[best])
        return {"top1": by_count[best], "kept_features": counts[best]}
