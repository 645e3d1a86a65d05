"""Finds what a MODEL argument names: its settings, the folder of its weights, and an adapter if it has one."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kogen.checkpoint import adapter_config, hub
from kogen.checkpoint.adapter import WEIGHT_FILE
from kogen.checkpoint.adapter_config import MERGE_IT, AdapterConfig
from kogen.checkpoint.config import Config, read_config
from kogen.checkpoint.folders import Folder
from kogen.checkpoint.quantisation import Quantisation, read_quantisation
from kogen.checkpoint.shards import INDEX, SINGLE, find_weights, is_inside
from kogen.checkpoint.stored import StoredFormat
from kogen.errors import CheckpointError, KogenError
from kogen.io.documents import Document, read_json, suggestion

CONFIG_FILE, GENERATION_FILE, MODELOPT_FILE = "config.json", "generation_config.json", "hf_quant_config.json"
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Checkpoint:
    """`base` is None for a shape or a bare config.json. `passed_over` is then a folder whose weights go unused."""

    name: str
    config: Config
    modelopt: Config | None  # Its hf_quant_config.json.
    base: Folder | None = None
    adapter: Folder | None = None
    adapter_config: AdapterConfig | None = None
    passed_over: Path | None = None

    @property
    def weight_files(self) -> tuple[str, ...]:
        """The first of these that exists holds or lists the base model's tensors."""
        if (named := self.config.get("transformers_weights")) is None:
            return SINGLE, INDEX
        if not (isinstance(named, str) and named.endswith((".safetensors", ".index.json")) and is_inside(named)):
            message = f"expected a safetensors file or an index inside the checkpoint's folder, not {named!r:.60}"
            raise self.config.fault("transformers_weights", message)
        return (named,)

    @property
    def needs_download(self) -> bool:
        if self.adapter and self.adapter.needs_download([WEIGHT_FILE]):
            return True
        return bool(self.base and self.base.needs_download(self.weight_files))

    @property
    def generation_file(self) -> Path | None:
        folders = filter(None, (self.adapter, self.base))
        return next((folder.path / GENERATION_FILE for folder in folders if folder.has(GENERATION_FILE)), None)

    def quantisation(self, formats: Sequence[StoredFormat]) -> Quantisation | None:
        """How its settings say that the weights are stored."""
        try:
            return read_quantisation(self.config, self.modelopt, formats)
        except CheckpointError as error:
            if self.adapter_config and self.base != self.adapter:
                raise _unusable_base(self.adapter_config, error) from None
            raise

    def fetch_text(self) -> Path | None:
        """The folder of the tokenizer, whose files are fetched at the first call."""
        return self._text_folder

    @cached_property
    def _text_folder(self) -> Path | None:
        for folder in filter(None, dict.fromkeys((self.adapter, self.base))):
            folder.fetch(hub.TEXT_FILES)
        if not self.base:
            return None
        if not (self.adapter and (own := _files(self.adapter, hub.TEXT_FILES))):
            return self.base.path
        settings, vocabulary = own.get("tokenizer_config.json"), _files(self.adapter, hub.VOCABULARY_FILES)
        if settings and vocabulary:
            return self.adapter.path
        # The adapter has only a part of a tokenizer, such as a chat template. The rest is its base model's.
        replaced = _files(self.base, hub.VOCABULARY_FILES) if vocabulary else {}
        if settings and "chat_template" in read_json(settings, CheckpointError).data:
            replaced |= _files(self.base, _TEMPLATES)
        files = _files(self.base, (CONFIG_FILE, *hub.TEXT_FILES))
        joined = Path(tempfile.mkdtemp(prefix="kogen-tokenizer-"))
        weakref.finalize(self, shutil.rmtree, joined, ignore_errors=True)
        for name, file in ({name: files[name] for name in files.keys() - replaced} | own).items():
            (joined / name).parent.mkdir(exist_ok=True)
            (joined / name).symlink_to(file.absolute())
        return joined


def locate(model: str | os.PathLike[str], shapes: Mapping[str, Mapping[str, Any]], weights: bool) -> Checkpoint:
    """Only settings are read or fetched. With `weights`, a folder's own must not lose to the shape of its name."""
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError(f"a model is a hub id, a folder, a config.json or a bundled shape, not {model!r}")
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    if name.lower() in shapes and not has_settings(path):
        if found := _some_weights(path):
            way_out = f"put the model's {CONFIG_FILE} beside them to use them, or run elsewhere for the bundled shape"
            if weights:
                raise CheckpointError(f"the folder {path} has weights ({found}) but no {CONFIG_FILE}; {way_out}")
            _log.warning("%s is the bundled shape, though the folder has weights (%s); %s", name, found, way_out)
        config = Config(Document(name.lower(), shapes[name.lower()], CheckpointError))
        return Checkpoint(name.lower(), config, None)
    if os.path.isfile(path):
        return _from_file(path)
    if name and os.path.isdir(path):
        return _from_folder(path.resolve().name, Folder(path))
    if hub.is_id(name):
        return _from_folder(name, Folder.on_hub(name))
    raise CheckpointError(
        f"{name!r} is not a file, a folder, a hub id (owner/name, or owner/name@revision) or a bundled shape "
        f"({', '.join(shapes)}){suggestion(name.lower(), shapes)}"
    )


def has_settings(folder: Path) -> bool:
    """Whether it is a model's or an adapter's folder."""
    return any(os.path.exists(folder / name) for name in (CONFIG_FILE, adapter_config.CONFIG_FILE))


def weights_passed_over(folder: Path) -> str:
    return f"there are weights beside the config.json; to use them, name their folder: {shlex.quote(str(folder))}"


def require_own_weights(model: str | os.PathLike[str]) -> None:
    """For a command whose verdict on random weights would be taken for one on the checkpoint."""
    path = Path(os.path.expanduser(model))
    if path.name == CONFIG_FILE and os.path.isfile(path) and _some_weights(path.parent):
        raise CheckpointError(
            f"{path} stands for random weights, but {weights_passed_over(path.parent)}. For random ones, copy the "
            "file to another folder"
        )


def _some_weights(folder: Path) -> str | None:
    """The name of a file of weights there."""
    try:
        return min(
            (file.name for file in folder.iterdir() if file.name.endswith((*_WEIGHT_SUFFIXES, INDEX))), default=None
        )
    except (OSError, ValueError):
        return None


def _from_file(path: Path) -> Checkpoint:
    if path.suffix.lower() in _WEIGHT_SUFFIXES:
        raise CheckpointError(f"{path} is a file of weights; name a folder that has config.json and safetensors")
    if path.name in (adapter_config.CONFIG_FILE, MODELOPT_FILE):
        raise CheckpointError(f"{path} does not describe a whole model; name its folder")
    config, folder = read_config(path), Folder(path.parent)
    modelopt = _modelopt(folder) if path.name == CONFIG_FILE else None
    beside = folder.has(CONFIG_FILE) and _some_weights(folder.path)
    return Checkpoint(path.name, config, modelopt, passed_over=folder.path if beside else None)


def _modelopt(folder: Folder) -> Config | None:
    return read_config(folder.path / MODELOPT_FILE) if folder.has(MODELOPT_FILE) else None


def _from_folder(name: str, folder: Folder) -> Checkpoint:
    if not folder.has(adapter_config.CONFIG_FILE):
        if folder.has(WEIGHT_FILE):
            raise CheckpointError(
                f"{folder.path / WEIGHT_FILE} has no {adapter_config.CONFIG_FILE} to say how it is merged; put that "
                "beside it, or move the adapter away to run the base model"
            )
        return _whole_model(name, folder)
    config = AdapterConfig(folder.path)
    # As in transformers, weights beside the adapter count in a local folder, and the named base on the hub.
    base = folder if not folder.hub_id and find_weights(folder.path) else _named_base(folder, config)
    try:
        return replace(_whole_model(name, base), adapter=folder, adapter_config=config)
    except CheckpointError as error:
        if base == folder:
            raise
        raise _unusable_base(config, error) from None


def _unusable_base(config: AdapterConfig, error: CheckpointError) -> KogenError:
    """QLoRA names the 4-bit copy on which it was trained."""
    message = f"kogen cannot load this base model; if it is a quantised copy, name the original here. {error}"
    return config.file.fault("base_model_name_or_path", message)


def _whole_model(name: str, folder: Folder) -> Checkpoint:
    if not folder.has(CONFIG_FILE):
        if folder.hub_id:
            raise CheckpointError(f"{folder.hub_id} has no {CONFIG_FILE}; name a model in the format of transformers")
        if found := _some_weights(folder.path):
            raise CheckpointError(
                f"the folder {folder.path} has weights ({found}) but no {CONFIG_FILE}; put the model's beside them"
            )
    config = read_config(folder.path / CONFIG_FILE)
    return Checkpoint(name, config, _modelopt(folder), folder)


def _named_base(adapter: Folder, config: AdapterConfig) -> Folder:
    """A relative path counts from the working folder, as in peft, or else from a local adapter's own."""
    key, named, revision = "base_model_name_or_path", config.settings.base_model_name_or_path, config.settings.revision
    path = Path(os.path.expanduser(named or ""))
    places = [path] if adapter.hub_id else [path, adapter.path / path]
    base = next((Folder(place) for place in places if named and os.path.isdir(place)), None)
    hub_id = f"{named}@{revision}" if revision else named or ""
    # The oldest models on the hub have no owner.
    if not base and named and hub.is_id(hub_id if "/" in named else f"owner/{hub_id}"):
        try:
            base = Folder.on_hub(hub_id)
        except hub.NotOnHub:
            pass
        except CheckpointError as error:
            raise config.file.fault(key, str(error)) from None
    if not base and adapter.hub_id and adapter.has(CONFIG_FILE):
        return adapter
    if not base:
        found = f"{named!r:.200} is not a folder here, nor a model on the hub that you can read"
        way_out = "name the base model here, or put the adapter's files beside that model's weights"
        raise config.file.fault(key, f"{found if named else 'the adapter names no base model'}; {way_out}")
    if base.has(adapter_config.CONFIG_FILE) and not base.path.samefile(adapter.path):
        raise config.file.fault(key, f"{named} has an adapter of its own, and kogen merges only one; {MERGE_IT}")
    return base


def _files(folder: Folder, patterns: Sequence[str]) -> dict[str, Path]:
    files = (file for pattern in patterns for file in folder.path.glob(pattern))
    return {str(file.relative_to(folder.path)): file for file in files if file.is_file()}
