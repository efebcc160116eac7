"""One image file, without a label."""

from functools import partial

from robustvit.data.decoding import SUFFIXES
from robustvit.data.image_files import unlabelled_files
from robustvit.data.image_set import Splits
from robustvit.data.readers.base import READERS, DataSpec, Reader


@READERS.register
class SingleImage(Reader):
    name = "image"

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        path = spec.path
        return bool(path and path.suffix.lower() in SUFFIXES and path.is_file() and not spec.labels)

    def splits(self) -> Splits:
        return {"all": partial(unlabelled_files, self.path.parent, [self.path.name])}
