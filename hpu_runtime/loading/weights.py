"""Fill a model from safetensors shards, one tensor at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.progress import tracked
from hpu_runtime.layers.context import Loadable
from hpu_runtime.platforms import Platform

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def locate_weights(
    model: nn.Module, shards: Sequence[Path], harmless_extras: tuple[str, ...], tied_copies: Mapping[str, str]
) -> dict[str, Path]:
    """The shard of each weight, after checking all the headers against the model, which needs no memory yet."""
    wanted = {name: target for layer in _layers(model) for name, target in layer.checkpoint_slices()}
    found: dict[str, Path] = {}
    extras: dict[str, Path] = {}
    for shard in shards:
        for name, shape, dtype in _header(shard):
            if name not in wanted:
                extras[name] = shard
            elif shape != list(wanted[name].shape):
                raise InputError(
                    f"{name} in {shard.name} has shape {shape}, but config.json implies {list(wanted[name].shape)}; "
                    "use the config.json that was published with these weights"
                )
            elif dtype not in _FLOAT_TYPES:
                raise InputError(
                    f"{name} in {shard.name} is {dtype}, which is not supported; use a bf16 or fp16 checkpoint"
                )
            else:
                found[name] = shard
    if missing := wanted.keys() - found.keys():
        raise InputError(f"the checkpoint lacks {_some(missing)}; download it again, or check its config.json")
    for copy in extras.keys() & tied_copies.keys():
        if not torch.equal(
            _first_rows(extras.pop(copy), copy), _first_rows(found[tied_copies[copy]], tied_copies[copy])
        ):
            raise InputError(
                f"config.json ties {copy} to {tied_copies[copy]}, but the checkpoint's two differ; "
                "set tie_word_embeddings to false to use both, or remove the first"
            )
    if unexplained := [name for name in extras if not name.endswith(harmless_extras)]:
        raise InputError(
            f"the checkpoint holds {_some(unexplained)}, which the model in config.json has no use for; "
            "use the config.json that was published with these weights, or remove them"
        )
    return found


def load_weights(model: nn.Module, platform: Platform, located: Mapping[str, Path] | None, progress: bool) -> None:
    """Give the model memory on the device and fill it. With nothing `located`, the weights are random."""
    generator = torch.Generator().manual_seed(0)
    for layer in tracked(_layers(model), "Loading", progress):
        layer.to_empty(device="cpu" if platform.traits.loads_whole_tensors else platform.device)
        for name, target in layer.checkpoint_slices():
            if located is None:
                _randomize(target, generator)
                continue
            # Closing the shard unmaps its pages, so the host never holds more than one tensor.
            with safe_open(located[name], framework="pt") as shard:
                target.copy_(shard.get_tensor(name))
        layer.to(platform.device)
        layer.finish_loading()


def _layers(model: nn.Module) -> list[Loadable]:
    return [module for module in model.modules() if isinstance(module, Loadable)]


def _header(shard: Path) -> Iterator[tuple[str, list[int], str]]:
    try:
        with safe_open(shard, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a mapping)
                entry = file.get_slice(name)
                yield name, entry.get_shape(), entry.get_dtype()
    except (SafetensorError, OSError) as error:
        raise InputError(f"{shard} is truncated or damaged ({error}); download it again") from error


def _first_rows(shard: Path, name: str) -> Tensor:
    with safe_open(shard, framework="pt") as file:
        return file.get_tensor(name)[:1024].float()


def _randomize(target: Tensor, generator: torch.Generator) -> None:
    """Values that keep activations near 1, as zeros would flatter a benchmark. A prime-sized sample is repeated."""
    sample = torch.randn(min(target.numel(), 65_537), generator=generator)
    sample = sample * target.shape[-1] ** -0.5 if target.dim() > 1 else 1 + sample / 10
    tiled = sample.to(target.device, target.dtype).repeat(-(-target.numel() // len(sample)))
    target.copy_(tiled[: target.numel()].view(target.shape))


def _some(names: Collection[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")
