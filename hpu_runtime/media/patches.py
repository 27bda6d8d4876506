"""Pictures laid end to end as the tower's patches, padded to one of its sizes."""

from collections.abc import Sequence

import numpy as np

from graphs.bucket import Ints
from hpu_runtime.core.arrays import padded
from hpu_runtime.core.encoder_config import VisionConfig
from hpu_runtime.core.media import Picture


def pack_patches(
    config: VisionConfig, pictures: Sequence[tuple[Picture, Ints]], tokens: int
) -> tuple[np.ndarray, dict[str, Ints]]:
    """The pixels, and arrays that describe each patch. A picture comes with the pool row of each of its tokens.

    A token's patches are neighbours, and so are the tokens of a window.
    """
    merge, side, group = config.merge, config.patch_size, config.merge**2
    pixels = np.zeros((tokens, merge, merge, 3, config.frames, side, side), np.uint8)
    names = "rows", "columns", "heights", "widths", "picture_firsts", "picture_ends", "window_firsts", "window_ends"
    table = np.zeros((len(names), tokens, group), np.int32)
    # A filler patch attends to itself alone.
    table[4:] = np.arange(tokens * group).reshape(tokens, group) + np.array([0, 1, 0, 1])[:, None, None]
    pool_rows, first = [], 0
    for picture, rows in pictures:
        row, column = np.divmod(np.arange(picture.tokens), picture.width)
        windows = row // config.window * picture.width + column // config.window if config.window else row * 0
        order = windows.argsort(kind="stable")
        row, column, windows, own = row[order], column[order], windows[order], slice(first, first + picture.tokens)
        squares = picture.pixels.reshape(-1, picture.height, merge, side, picture.width, merge, side, 3)
        pixels[own] = squares.transpose(1, 4, 2, 5, 7, 0, 3, 6)[row, column]
        table[:2, own] = (
            np.stack((row, column))[..., None] * merge + np.stack(np.divmod(np.arange(group), merge))[:, None]
        )
        table[2:6, own] = np.array(
            [picture.height * merge, picture.width * merge, own.start * group, own.stop * group]
        )[:, None, None]
        table[6:, own] = (first + np.stack([windows.searchsorted(windows, end) for end in ("left", "right")]))[
            ..., None
        ] * group
        pool_rows += rows[order].tolist()
        first = own.stop
    arrays = dict(zip(names, table.reshape(len(names), -1), strict=True))
    return pixels.ravel(), {**arrays, "targets": padded(np.array(pool_rows, np.int32), tokens)}
