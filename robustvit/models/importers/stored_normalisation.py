"""A mean and std that a file keeps among its tensors, as a layer in front of its network."""

import re

from robustvit.models.weights import Weights

Normalisation = dict[str, tuple[float, ...]]
MEAN = re.compile(r"(?P<layer>.*?)(?P<lead>(?:(?:new|pixel|img|image|input|norm)_|_)?)(mean|mu)")
# A layer that adds noise has a mean and a sigma too.
NORMALISING_LAYER = re.compile(r"norm|pre_?proc|transform|input|scal|^((module|model|net|\d+)\.)*$")


def split_off_normalisations(tensors: Weights) -> tuple[Weights, list[Normalisation]]:
    """The other tensors, and each pair of a mean and a std on the [0,1] scale."""
    rest, found = dict(tensors), []
    for name, mean in tensors.items():
        match = MEAN.fullmatch(name)
        if not match or mean.numel() not in (1, 3) or match["layer"][-1:] not in ("", "."):
            continue
        partners = (match["layer"] + match["lead"] + word for word in ("std", "sigma"))
        partner = next((key for key in partners if key in tensors), None)
        if partner and NORMALISING_LAYER.search(match["layer"].lower()):
            found.append(on_unit_scale(*(rest.pop(k).flatten().tolist() for k in (name, partner))))
    return rest, found


def on_unit_scale(mean: list[float], std: list[float]) -> Normalisation:
    """OpenMMLab and Detectron normalise pixels that run to 255."""
    scale = 255 if max(mean) > 1 else 1
    # Rounded, because a fp32 tensor holds 0.485 as 0.48500001.
    return {
        key: tuple(float(f"{value / scale:.7g}") for value in values)
        for key, values in (("mean", mean), ("std", std))
    }
