"""Where a model came from, and which of those files go with it when it is saved."""

import filecmp
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from narrowfloat.checkpoints.containers import mapping
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.pipeline.steps import static_scale_of
from narrowfloat.checkpoints.sources import filenames, hub, manifest, replacing
from narrowfloat.checkpoints.sources.left_out_files import ADAPTER_CONFIG
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.torch import transformers_internals

_PIPELINE = "modules.json"  # sentence-transformers' list of the modules that follow the model
_READ_BY_LOADERS = (".json", ".py", ".safetensors", *filenames.PICKLES)


@dataclass(frozen=True)
class ModelOrigin:
    """The parts of a model's checkpoint that the model does not hold but that saving needs. It keeps no file open.

    Attributes:
        dialect: the checkpoint's dialect, or None if the checkpoint was not quantized.
        activations: the activation scheme of each weight, by the weight's name in the checkpoint.
        global_scales: the tensor scale of each weight, by the same names, in the convention that was stored.
        scales: the activation and KV cache scales, each with its stored dtype.
        tokenizer: the contents of its tokenizer's files, since the folder may be gone or hold another model later.
        repository: the hub's name and commit for a model whose other files have not been downloaded.
        extra_files: the path and stamp of each of its other files, to detect later changes.
        weights: the paths and stamps of the weight files that the model was loaded from or saved to.
        ties: maps each packed weight that transformers would tie to the weight that it would be tied to.
        loaded_ns: when the model was loaded or quantized, on the clock of files' modification times.
    """

    dialect: str | None = None
    kv_cache: Scheme | None = None
    activations: Mapping[str, Scheme] = field(default_factory=dict)
    global_scales: Mapping[str, GlobalScale] = field(default_factory=dict)
    scales: Mapping[str, tuple[GlobalScale, str]] = field(default_factory=dict)
    tokenizer: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    repository: tuple[str, str] | None = None
    extra_files: Mapping[str, mapping.FileVersion] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    weights: frozenset[mapping.FileVersion] = frozenset()
    ties: Mapping[str, str] = field(default_factory=dict)
    loaded_ns: int = field(default_factory=time.time_ns)

    @classmethod
    def of(cls, checkpoint: Checkpoint, scales: Iterable[str]) -> Self:
        def copied(global_scale: GlobalScale) -> GlobalScale:
            return replace(global_scale, values=np.array(global_scale.values))

        entries, source, tokenizer = checkpoint.entries, checkpoint.source, tokenizer_files(checkpoint)
        return cls(
            checkpoint.dialect if any(entry.scheme for entry in entries.values()) else None,
            checkpoint.kv_cache,
            {name: entry.activations for name, entry in entries.items() if entry.activations},
            {name: copied(entry.factor()) for name, entry in entries.items() if entry.scheme and entry.factor},
            {name: (copied(static_scale_of(entries[name])), entries[name].dtype) for name in scales},
            {name: content for name, content in tokenizer.items() if name != manifest.GENERATION_CONFIG},
            None,
            {name: mapping.FileVersion.of(path) for name, path in source.extra_files.items() if name not in tokenizer},
            source.left_out,
            frozenset(mapping.FileVersion.of(path.parent.resolve() / path.name) for path in source.files),
        )

    @classmethod
    def of_stock_model(cls, model: Any) -> Self:
        """Returns the origin of a model that transformers loaded, from its `name_or_path`."""
        name = model.name_or_path
        if not (name and (folder := Path(name)).is_dir()):
            commit = name and (transformers_internals.commit_hash(model.config) or hub.cached_commit(name))
            return cls(repository=(name, commit) if commit else None)
        if not _is_config_of(folder / manifest.CONFIG, model):  # it came from a subfolder, or has been overwritten
            return cls()
        carried, left_out = manifest.other_files(manifest.list_files(folder), folder.joinpath)
        return cls(weights=weight_file_stamps(folder)).with_files({each: folder / each for each in carried}, left_out)

    def with_files(self, extra_files: Mapping[str, Path], left_out: Mapping[str, str]) -> Self:
        files = {
            name: path for name, path in extra_files.items() if name != manifest.GENERATION_CONFIG and path.is_file()
        }
        tokenizer = {name: path.read_bytes() for name, path in files.items() if filenames.is_tokenizer_file(name)}
        others = {name: mapping.FileVersion.of(path) for name, path in files.items() if name not in tokenizer}
        return replace(self, tokenizer=tokenizer, extra_files=others, left_out=left_out, repository=None)

    def downloaded(self) -> Self:
        return self.with_files(*hub.fetch_extra_files(*self.repository)) if self.repository else self


def _is_config_of(path: Path, model: Any) -> bool:
    """Whether a config.json, or a config nested in it, has the model's type and hidden size."""
    config = jsonfile.read_object(path) if path.is_file() else {}
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    width = getattr(model.config, "hidden_size", None)
    return any(
        each.get("model_type") == model.config.model_type and each.get("hidden_size", width) == width for each in parts
    )


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Returns the contents of a checkpoint's tokenizer files and generation config, from its folder or its header."""
    extra_files = checkpoint.source.extra_files
    found = {name: extra_files[name].read_bytes() for name in manifest.tokenizer_and_generation_files(extra_files)}
    with suppress(CheckpointError):  # a model runs on token ids without a tokenizer, and a save says that it has none
        found |= extras.embedded_files(checkpoint)
    return found


def weight_file_stamps(folder: Path) -> frozenset[mapping.FileVersion]:
    return frozenset(mapping.FileVersion.of(folder.resolve() / name) for name in manifest.model_files(folder))


def extra_files_for(
    folder: Path, origin: ModelOrigin, scratch: Path, is_gguf: bool, copies_all_files: bool
) -> tuple[dict[str, Path], list[str]]:
    """Returns the files to write to `folder` beside the weights and configs, by name, and notes for the report.

    Args:
        copies_all_files: whether to write all of the source's other files, and not only its tokenizer.

    Raises:
        CheckpointError: if what is in `folder` would change the model, or would be left without its own files.
    """
    names, replaced = manifest.list_files(folder), replacing.replaced_files(folder, is_gguf)
    has_other_model = bool(replaced) and origin.weights.isdisjoint(weight_file_stamps(folder))
    _check_folder(folder, names, replaced, is_gguf)
    own, notes = _own_tokenizer(origin, scratch), list[str]()
    found = {name: folder / name for name in names if filenames.is_tokenizer_file(name)}
    vocabularies = [path for name, path in found.items() if filenames.is_vocabulary(name)]
    # The user has saved a tokenizer for this model if it is newer than the model, and the weights beside it are older.
    newest = max((path.stat().st_mtime_ns for path in vocabularies), default=0)
    is_saved_by_user = (
        newest >= origin.loaded_ns > max((each.stamp[1] for each in weight_file_stamps(folder)), default=0)
    )
    if has_other_model and not is_saved_by_user:
        found = {}
    elif vocabularies:
        if not (replaced or is_saved_by_user):
            _check_tokenizer(folder, own, found, has_owner=any(map(_is_model, names)))
        own = {name: path for name, path in own.items() if "processor" in name}
    extra_files = own | found
    if not copies_all_files:
        return extra_files, notes
    if has_other_model and _PIPELINE in names and _PIPELINE not in origin.extra_files:
        raise CheckpointError(
            f"save_pretrained: {folder / _PIPELINE} belongs to the model that is there, and would add that model's "
            "pipeline modules to this one",
            "remove it, or choose another folder",
        )

    for name, file in origin.extra_files.items():
        is_intact = file.path.exists() and mapping.FileVersion.of(file.path).stamp == file.stamp
        if name not in names and is_intact:
            extra_files[name] = file.path
        elif name not in names:
            notes.append(f"Left out (changed or removed since the model was loaded): {name}.")
        elif (
            has_other_model
            and name.endswith(_READ_BY_LOADERS)
            and not (is_intact and _is_same(file.path, folder / name))
        ):
            raise CheckpointError(
                f"save_pretrained: {folder / name} belongs to the model that is there, and this model has another file "
                "of that name",
                "remove it, or choose another folder",
            )
    if not any(map(filenames.is_vocabulary, extra_files)):
        notes.append("No tokenizer was saved, since none is known for this model.")
    return extra_files, notes


def _check_tokenizer(folder: Path, own: Mapping[str, Path], found: Mapping[str, Path], has_owner: bool) -> None:
    """Refuses a folder whose tokenizer we may not delete, if its vocabulary differs or another model there uses it."""
    common = list(filter(filenames.is_vocabulary, own.keys() & found.keys()))
    if any(_is_same(own[name], found[name]) for name in common):
        return
    is_other = False
    if "tokenizer.json" in common:
        with suppress(CheckpointError):  # added tokens are outside the "model"
            ours, theirs = (jsonfile.read_object(each["tokenizer.json"]).get("model", {}) for each in (own, found))
            is_other = ours.get("vocab") != theirs.get("vocab")
    if has_owner or is_other:
        raise CheckpointError(
            f"save_pretrained: {folder} has the tokenizer of another model",
            "choose another folder, or remove it and save your tokenizer after the model",
        )


def _check_folder(folder: Path, names: list[str], replaced: list[str], is_gguf: bool) -> None:
    if ADAPTER_CONFIG in names:
        raise CheckpointError(
            f"save_pretrained: {folder} holds a PEFT adapter, which transformers would apply to the saved model, even "
            "if it has been merged into it",
            "choose another folder",
        )
    if replaced:
        return
    # A GGUF file has its own config, so it can stay beside a new model. No other format can.
    others = [name for name in names if _is_model(name) and not name.lower().endswith(".gguf")]
    if others and (manifest.CONFIG in names or is_gguf) and any(map(_is_read_with_config, others)):
        raise CheckpointError(
            f"save_pretrained: {folder} holds a model in another format, {others[0]}, which loaders would mix up with "
            "this one",
            "choose another folder",
        )
    if manifest.CONFIG in names and not is_gguf and "model_type" not in jsonfile.read_object(folder / manifest.CONFIG):
        raise CheckpointError(
            f"save_pretrained: {folder / manifest.CONFIG} is not a model's config, and would be overwritten",
            "move it, or choose another folder",
        )
    if stale := [name for name in manifest.DOCUMENTS[1:] if name in names]:
        raise CheckpointError(
            f"save_pretrained: {folder / stale[0]} belongs to another model, and would be read as this one's",
            "move it, or choose another folder",
        )


def _is_model(name: str) -> bool:
    file = filenames.weight_file(name)
    return bool(file and not file.folder and file.has_model_stem)


def _is_read_with_config(name: str) -> bool:
    """Whether a loader could open this file: it is an unsharded weight file or a shard index."""
    file = filenames.weight_file(name)
    return bool(file and not file.is_one_of_several)


def _is_same(one: Path, other: Path) -> bool:
    return filecmp.cmp(one, other, shallow=False)


def _own_tokenizer(origin: ModelOrigin, scratch: Path) -> dict[str, Path]:
    for name, content in origin.tokenizer.items():
        (scratch / name).parent.mkdir(exist_ok=True)
        (scratch / name).write_bytes(content)
    return {name: scratch / name for name in origin.tokenizer}
