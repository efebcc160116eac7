"""ImageNet models from TensorFlow have 1,001 outputs, of which the first is a background class."""

from contextlib import suppress

import numpy as np

from robustvit.data.image_set import ImageSet
from robustvit.data.labels.classes import imagenet_with_background, is_placeholder
from robustvit.data.stream import load_pixels
from robustvit.errors import RobustvitError
from robustvit.evaluation.inference.classes import OutputClasses
from robustvit.evaluation.inference.prepared_model import PreparedModel

IMAGES_TRIED = 16


def settle_background(model: PreparedModel, images: ImageSet) -> None:
    """Give 1,001 unnamed outputs those names, unless the labels fit better as plain indices."""
    names = imagenet_with_background()
    if len(model.classes) != len(names) or not is_placeholder(model.classes.all_names):
        return
    named = OutputClasses(model.classifier.variant(classes=names), len(names), model.device)
    best = names
    if images.labelled:
        rows = images.first_by_content(IMAGES_TRIED)
        x = load_pixels(images, rows, model.preprocessing).to(model.device)
        predicted, right = model.logits(x).argmax(1).cpu().numpy(), {names: -1}
        for classes in (named, model.classes):
            with suppress(RobustvitError):  # the labels may not fit one of the two at all
                right[classes.all_names] = (
                    np.asarray(classes.labels(images))[rows] == predicted
                ).sum()
        best = max(right, key=right.__getitem__)
    model.classes.names = model.classes.all_names = best
