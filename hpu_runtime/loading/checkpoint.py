"""A checkpoint's files, in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.files import user_path
from hpu_runtime.core.json_file import JsonFile

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODELOPT = "hf_quant_config.json"
_SMALL_FILES = (
    "*config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "*.jinja",
    "chat_template.json",
    _INDEX,
)


class Checkpoint:
    """Weights are downloaded only when asked for, so that an unsupported model is refused first."""

    def __init__(self, model: str | Path, revision: str | None = None, files: Sequence[str] = _SMALL_FILES) -> None:
        self._name = str(model)
        self._revision = revision
        self.folder = user_path(model)
        if not self._name:  # as from a shell variable that is not set; it would mean the current folder
            raise InputError("the model's name is empty; give a folder, or a hub id such as owner/name")
        if self.folder.is_file():
            raise InputError(f"{model} is a file; give the folder that holds the model's config.json, or a hub id")
        self._local = self.folder.is_dir()
        if not self._local:
            self.folder = self._download(files)
            # Later downloads must come from the same commit, which names the snapshot's folder.
            self._revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise InputError(
                f"{model} has no config.json; give a folder or hub id that holds a transformers checkpoint"
            )
        self.config = JsonFile.read(self.folder / "config.json")
        if (self.folder / _MODELOPT).exists() and not self.config.has("quantization_config"):
            quantization = {**JsonFile.read(self.folder / _MODELOPT).values, "quant_method": "modelopt"}
            self.config = JsonFile(self.config.name, {**self.config.values, "quantization_config": quantization})
        self.generation_config = self._optional("generation_config.json")

    def processors(self) -> tuple[JsonFile, JsonFile]:
        """The settings for images and for videos, from whichever of transformers' layouts holds them."""
        joined, images = self._optional("processor_config.json"), self._optional("preprocessor_config.json")
        videos = joined.section("video_processor"), self._optional("video_preprocessor_config.json")
        return joined.section("image_processor") if joined.has("image_processor") else images, next(
            (each for each in videos if each.values), images
        )

    def _optional(self, name: str) -> JsonFile:
        return JsonFile.read(self.folder / name) if (self.folder / name).exists() else JsonFile(name, {})

    def shards(self) -> list[Path]:
        names = [_SINGLE_FILE]
        if (self.folder / _INDEX).exists() and not (self.folder / _SINGLE_FILE).exists():
            names = sorted(set(map(str, JsonFile.read(self.folder / _INDEX).section("weight_map").values.values())))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise InputError(f"{_INDEX} names a file outside the checkpoint; download the checkpoint again")
        if not self._local and not all((self.folder / name).is_file() for name in names):
            self._download(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"{self._name} lacks {name}; download the checkpoint again. Only safetensors weights are read, "
                    "and load_format='dummy' runs without any"
                )
        return [self.folder / name for name in names]

    def _download(self, patterns: Sequence[str]) -> Path:
        try:
            return Path(snapshot_download(self._name, revision=self._revision, allow_patterns=list(patterns)))
        except HFValidationError as error:
            raise InputError(f"{self._name} is neither a folder nor a hub id such as owner/name; check it") from error
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self._name} is not a folder, and could not be had from the Hugging Face hub ({cause}); "
                "check the name, the revision and the network, and run `hf auth login` for a gated model"
            ) from error


def read_config(model: str | Path, revision: str | None = None) -> JsonFile:
    """Downloads nothing else."""
    return Checkpoint(model, revision, ["config.json", _MODELOPT]).config
