"""Puts a prompt's images and videos in place of their placeholders."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpu_runtime.core.encoder_config import VisionConfig
from hpu_runtime.core.errors import InputError, require_number
from hpu_runtime.core.media import Grid, Media, Picture
from hpu_runtime.media.images import fitted_size, read_image, resized
from hpu_runtime.media.mrope import MRopeState
from hpu_runtime.media.picture_limits import PictureLimits

_MOST_FRAMES = 4096
_USUAL_FPS = 2.0


@dataclass
class _Layout:
    token_ids: list[int] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)


@dataclass(frozen=True)
class PictureReader:
    config: VisionConfig
    limits: PictureLimits
    max_model_len: int
    encode: Callable[[str], list[int]]

    def read(self, token_ids: Sequence[int], data: Mapping[str, Any]) -> tuple[list[int], Media | None]:
        """The prompt with a token for each square of its pictures. `token_ids` has one placeholder for each item."""
        config = self.config
        if unknown := data.keys() - {"image", "video"}:
            raise InputError(f"this model reads no {min(map(str, unknown))}; give it image or video")
        images = self._items("image", data.get("image"), token_ids.count(config.image_token))
        videos = self._items("video", data.get("video"), token_ids.count(config.video_token))
        layout, skipped = _Layout(), -1
        for index, token in enumerate(token_ids):
            if token == config.image_token:
                self._add_image(layout, next(images))
            elif token == config.video_token:
                marks = [*layout.token_ids[-1:], *token_ids[index + 1 : index + 2]]
                if config.timestamps and marks == [config.start_token, config.end_token]:
                    skipped = index + 1  # each of its pictures gets its own marks
                    layout.token_ids.pop()
                self._add_video(layout, next(videos))
            elif index != skipped:
                layout.token_ids.append(token)
        if MRopeState(1).init_prefill_mrope_positions(0, layout.grids) > self.max_model_len:
            raise InputError("a video spans more positions than max_model_len; give a higher fps, or raise the limit")
        return layout.token_ids, Media(layout.grids, layout.pictures) if layout.grids else None

    def _items(self, kind: str, given: Any, placeholders: int) -> Iterator[Any]:
        several = isinstance(given, list) and (kind == "image" or not given or _is_video(given[0]))
        items = [] if given is None else given if several else [given]
        if len(items) > self.limits.counts[kind]:
            raise InputError(
                f"it has {len(items)} {kind}s, over the limit of {self.limits.counts[kind]}; raise limit_mm_per_prompt"
            )
        if len(items) != placeholders:
            raise InputError(
                f"it has {placeholders} {kind} placeholders and {len(items)} {kind}s; "
                f"write <|vision_start|><|{kind}_pad|><|vision_end|> once for each"
            )
        return iter(items)

    def _add_image(self, layout: _Layout, source: Any) -> None:
        image = read_image(source)
        shape = self._shape(layout, image, 1, *self.limits.image_pixels)
        layout.grids.append(Grid(len(layout.token_ids), 1, *shape))
        self._add_picture(layout, [image], shape, self.config.image_token)

    def _add_video(self, layout: _Layout, source: Any) -> None:
        config, (frames, times) = self.config, _frames_and_times(source)
        groups = np.minimum(np.arange(len(frames) + -len(frames) % config.frames), len(frames) - 1).reshape(
            -1, config.frames
        )
        least, most = (each / (groups.size if config.timestamps else 1) for each in self.limits.video_pixels)
        most = min(most, self.limits.image_pixels[1])
        shape = self._shape(layout, read_image(frames[0]), len(groups), min(least, most / 2), most)
        if not config.timestamps:
            seconds = config.frames * (times[-1] - times[0]) / max(len(times) - 1, 1)
            step = 1.0 if config.positions_a_second is None else config.positions_a_second * float(seconds)
            layout.grids.append(Grid(len(layout.token_ids), len(groups), *shape, step))
        for group in groups:
            if config.timestamps:
                layout.token_ids += [*self.encode(f"<{times[group[[0, -1]]].mean():.1f} seconds>"), config.start_token]
                layout.grids.append(Grid(len(layout.token_ids), 1, *shape))
            self._add_picture(layout, [read_image(frames[each]) for each in group], shape, config.video_token)
            layout.token_ids += [config.end_token] * config.timestamps

    def _shape(self, layout: _Layout, image: Any, pictures: int, least: float, most: float) -> tuple[int, int]:
        height, width = fitted_size(image.height, image.width, self.config.token_side, least, most)
        if height * width > self.limits.most_tokens:
            raise InputError(
                f"a picture of {image.width} by {image.height} is too narrow for max_pixels; crop it, or raise that"
            )
        if len(layout.token_ids) + pictures * height * width >= self.max_model_len:
            raise InputError(
                f"it is too long: with {pictures * height * width} tokens of pictures, it leaves no room within "
                f"max_model_len ({self.max_model_len}); raise that, or lower max_pixels in mm_processor_kwargs"
            )
        return height, width

    def _add_picture(self, layout: _Layout, frames: Sequence[Any], shape: tuple[int, int], token: int) -> None:
        pixels = np.stack([resized(each, *(side * self.config.token_side for side in shape)) for each in frames])
        key = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        layout.pictures.append(Picture(key, len(layout.token_ids), *shape, pixels))
        layout.token_ids += [token] * layout.pictures[-1].tokens


def _is_video(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 4


def _frames_and_times(source: Any) -> tuple[Sequence[Any], np.ndarray]:
    """`source` is the frames, or a pair of them and a dict with their `fps` and perhaps their `frames_indices`."""
    described = isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping)
    frames: Any = source[0] if described else source
    facts: Mapping[str, Any] = source[1] if described else {}
    if not _is_video(frames) or not 0 < len(frames) <= _MOST_FRAMES:
        raise InputError(
            f"a video must be 1 to {_MOST_FRAMES} decoded frames; give a list of images, "
            "or a uint8 array of [frames, height, width, 3]"
        )
    require_number("a video's fps", fps := facts.get("fps", _USUAL_FPS), 1e-3, 1e4)
    try:
        indices = np.asarray(
            range(len(frames)) if facts.get("frames_indices") is None else facts["frames_indices"], float
        )
        if indices.shape != (len(frames),) or not (np.diff(indices, prepend=0, append=2**40) >= 0).all():
            raise ValueError
    except (ValueError, TypeError) as error:
        raise InputError(
            "a video's frames_indices must ascend from 0 or more; give one number for each frame"
        ) from error
    return frames, indices / fps
