"""Turn a stored image into the 8-bit picture that a viewer would show."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from robustvit.data.image_set import Raw, Unreadable
from robustvit.errors import first_line

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200
# Naming the formats keeps Pillow from handing a file to an outside program, as it does for EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
}


def decode(raw: bytes | np.ndarray | Image.Image, name: str, draft: bool = False) -> Image.Image:
    """A grey or RGB picture. With `draft` a JPEG comes out small, which is enough to check it."""
    try:
        if isinstance(raw, bytes):
            picture: Image.Image = Image.open(BytesIO(raw), formats=FORMATS)
        else:
            picture = Image.fromarray(raw) if isinstance(raw, np.ndarray) else raw
        width, height = picture.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        if picture.mode == "I" and picture.format == "TIFF":
            raise ValueError("32-bit pixels have no known range")
        if draft:
            picture.draft(None, (1, 1))
        return _eight_bit(ImageOps.exif_transpose(picture))
    except Image.DecompressionBombError as error:
        raise Unreadable(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable(f"{name} is not a readable image") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise Unreadable(f"{name} is not a readable image ({first_line(error)})") from error


def stored_shape(raw: Raw) -> tuple[int, int, int]:
    """Channels, height and width, from the header alone. Zeros if that cannot be read."""
    if isinstance(raw, Tensor):
        return raw.shape[0], raw.shape[1], raw.shape[2]
    if isinstance(raw, np.ndarray):
        return 1 if raw.ndim == 2 else 3, raw.shape[0], raw.shape[1]
    try:
        picture = Image.open(BytesIO(raw), formats=FORMATS) if isinstance(raw, bytes) else raw
        has_exif = "exif" in picture.info  # looking for it elsewhere would decode a PNG
        is_turned = has_exif and picture.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
    except Exception:  # decoding names the fault
        return 0, 0, 0
    height, width = picture.size if is_turned else picture.size[::-1]
    is_grey = picture.mode == "L" and not picture.has_transparency_data
    return 1 if is_grey or picture.mode.startswith("I") else 3, height, width


def _eight_bit(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if picture.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255
        pixels = np.asarray(picture).clip(0, 65535) / 257
        return Image.fromarray(pixels.round().astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
