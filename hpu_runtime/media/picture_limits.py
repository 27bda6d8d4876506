"""How pictures are sized and scaled: by the checkpoint's processor files, within the user's limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from hpu_runtime.core.encoder_config import VisionConfig
from hpu_runtime.core.errors import InputError, require_number
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.settings import Settings

_COUNTS = {"image": 16, "video": 2}
# In tokens. Checkpoints allow images of 16,384, for which a graph would be far larger than any prompt bucket.
_IMAGE_TOKENS = 4, 1280
_VIDEO_TOKENS = 128, 768
_MOST_TOKENS = 16_384
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3


@dataclass(frozen=True)
class PictureLimits:
    counts: Mapping[str, int]  # in a prompt
    image_pixels: tuple[float, float]
    video_pixels: tuple[float, float]  # of a frame; or of all frames, for a model with timestamps
    most_tokens: int  # of one picture
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def read(cls, config: VisionConfig, images: JsonFile, videos: JsonFile, settings: Settings) -> "PictureLimits":
        area, chosen = config.token_side**2, settings.mm_processor_kwargs or {}
        for key in ("do_resize", "do_rescale", "do_normalize"):
            if not images.flag(key, True):
                raise InputError(f"{key} is off in {images.name}, which is not supported; use the published file")
        images.integer("resample", _BICUBIC, _BICUBIC, _BICUBIC)
        least, most = _pixel_range(images, _IMAGE_TOKENS, area)
        most = chosen.get("max_pixels", max(min(most, _IMAGE_TOKENS[1] * area), chosen.get("min_pixels", 0)))
        least = chosen.get("min_pixels", min(least, most))
        if not least <= most <= _MOST_TOKENS * area or most < area:
            raise InputError(
                f"min_pixels is {least} and max_pixels {most}; in mm_processor_kwargs, give a max_pixels from {area} "
                f"to {_MOST_TOKENS * area}, and no larger min_pixels"
            )
        grown = (math.sqrt(least / area) + 2) ** 2  # growing a small image rounds both of its sides up
        return cls(
            counts={**_COUNTS, **(settings.limit_mm_per_prompt or {})},
            image_pixels=(least, most),
            video_pixels=_pixel_range(videos, _VIDEO_TOKENS, area),
            most_tokens=int(max(most / area, grown)),
            mean=_channels(images, "image_mean", _CLIP_MEAN),
            deviation=_channels(images, "image_std", _CLIP_STD),
        )


def _pixel_range(file: JsonFile, tokens: tuple[int, int], area: int) -> tuple[float, float]:
    size = file.section("size")
    least, most = (
        file.number(key, size.number(size.spelling(edge, key), default * area))
        for key, edge, default in zip(
            ("min_pixels", "max_pixels"), ("shortest_edge", "longest_edge"), tokens, strict=True
        )
    )
    return least, most


def _channels(file: JsonFile, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    values = file.items(key) or default
    for value in values:
        require_number(f"an entry of {key} in {file.name}", value, 0, exclusive=key == "image_std")
    if len(values) != 3:
        raise InputError(f"{key} in {file.name} has {len(values)} entries; give it one for each of 3 channels")
    return tuple(values)
