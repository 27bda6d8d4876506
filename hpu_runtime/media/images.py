"""Images in the forms that users have them, as RGB pixels of a size that the tower takes."""

import base64
import io
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpu_runtime.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_SOURCE_PIXELS = 2**26
_MOST_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(source: Any) -> "Image":
    """Upright and in RGB, over white. `source` is a PIL image, an array, a file's path or bytes, or a data URL."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise InputError("images need Pillow; run `pip install 'hpu-runtime[vision]'`") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the limit here is lower
            image = source if isinstance(source, Image.Image) else _opened(source)
        if not 0 < image.width * image.height <= MOST_SOURCE_PIXELS:
            raise ValueError(f"it is {image.width} by {image.height}, and may have 1 to {MOST_SOURCE_PIXELS} pixels")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and no fixed range")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        name = f" {str(source)[:80]}" if isinstance(source, str | Path) else ""
        raise InputError(
            f"cannot read the image{name}: {error}; give a smaller or whole file in one of {', '.join(_FORMATS)}, "
            "a PIL image, or a uint8 array of [height, width, 3]"
        ) from error


def fitted_size(height: int, width: int, side: int, least: float, most: float) -> tuple[int, int]:
    """In tokens of `side` pixels, as the models' processors choose it: near its own shape, within a count of pixels."""
    if max(height, width) > _MOST_ASPECT * min(height, width):
        raise InputError(f"an image is {width} by {height}; crop it to at most {_MOST_ASPECT} to 1")
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > most:
        shrink = math.sqrt(height * width / most)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if rows * columns * side**2 < least:
        growth = math.sqrt(least / (height * width))
        return math.ceil(height * growth / side), math.ceil(width * growth / side)
    return rows, columns


def resized(image: "Image", height: int, width: int) -> np.ndarray:
    from PIL.Image import Resampling

    return np.asarray(image.resize((width, height), Resampling.BICUBIC))


def _opened(source: Any) -> "Image":
    from PIL import Image

    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and "://" in source[:16]:
        raise InputError("URLs are not fetched; download the image and give the file, or a data: URL")
    if isinstance(source, str | Path | bytes):
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise ValueError(f"it is {type(source).__name__}, of {pixels.dtype} {list(pixels.shape)}")
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
