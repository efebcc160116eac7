"""How many images go through a model at once."""

from dataclasses import dataclass

from robustvit.backends.base import Backend

MAX_SLOTS = 1024


@dataclass
class BatchSize:
    # For a pass with a gradient in fp32.
    images: int
    # Cheaper passes may take more images, unless the user has fixed the size.
    is_fixed: bool

    def for_pass(self, backend: Backend, gradient: bool) -> int:
        if self.is_fixed:
            return self.images
        return min(self.images * backend.batch_factor(gradient), MAX_SLOTS)

    def halve(self) -> bool:
        """After running out of memory. False if every pass already takes one image."""
        could_shrink = self.images > 1 or not self.is_fixed
        self.is_fixed |= self.images == 1
        self.images = max(self.images // 2, 1)
        return could_shrink
