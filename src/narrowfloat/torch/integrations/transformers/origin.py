"""Where a model came from, and which of those files go with it when it is saved."""

import filecmp
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from narrowfloat.checkpoints.containers import mapping
from narrowfloat.checkpoints.global_scales import Factor
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.pipeline.steps import factor_of
from narrowfloat.checkpoints.sources import filenames, hub, manifest, replacing
from narrowfloat.checkpoints.sources.leftovers import ADAPTER_CONFIG
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme

_READ_BY_LOADERS = (".json", ".py", ".safetensors", *filenames.PICKLES)


@dataclass(frozen=True)
class Origin:
    """What a model's checkpoint had that the model has no use for. It holds no file open.

    Attributes:
        dialect: None if the checkpoint was not quantized.
        activations, factors: by the weight's name in the checkpoint. A factor is its tensor scale, as it was stored.
        scales: those of activations and caches, each with its stored dtype.
        tokenizer: the contents of its tokenizer's files, since the folder may be gone or hold another model later.
        repository: the hub's name and commit for a tokenizer that has not been downloaded.
        companions: its other files, as they were.
        weights: the files of weights that the model was loaded from or saved to, as they were.
        ties: for each packed weight that transformers would tie to another, that other.
    """

    dialect: str | None = None
    kv_cache: Scheme | None = None
    activations: Mapping[str, Scheme] = field(default_factory=dict)
    factors: Mapping[str, Factor] = field(default_factory=dict)
    scales: Mapping[str, tuple[Factor, str]] = field(default_factory=dict)
    tokenizer: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    repository: tuple[str, str] | None = None
    companions: Mapping[str, mapping.Origin] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    weights: frozenset[mapping.Origin] = frozenset()
    ties: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint, scales: Iterable[str]) -> Self:
        def copied(factor: Factor) -> Factor:
            return replace(factor, values=np.array(factor.values))

        entries, source, tokenizer = checkpoint.entries, checkpoint.source, tokenizer_files(checkpoint)
        return cls(
            checkpoint.dialect if any(entry.scheme for entry in entries.values()) else None,
            checkpoint.kv_cache,
            {name: entry.activations for name, entry in entries.items() if entry.activations},
            {name: copied(entry.factor()) for name, entry in entries.items() if entry.scheme and entry.factor},
            {name: (copied(factor_of(entries[name])), entries[name].dtype) for name in scales},
            {name: content for name, content in tokenizer.items() if name != manifest.GENERATION_CONFIG},
            None,
            {name: mapping.Origin.of(path) for name, path in source.companions.items() if name not in tokenizer},
            source.left_out,
            frozenset(mapping.Origin.of(path.parent.resolve() / path.name) for path in source.files),
        )

    @classmethod
    def of_stock_model(cls, model: Any) -> Self:
        """For a model that transformers loaded, which remembers the folder or the repository that it came from."""
        name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
        if not (name and (folder := Path(name)).is_dir()):
            return cls(repository=(name, commit) if name and commit else None)
        if not (folder / manifest.CONFIG).exists():  # it came from a subfolder, and does not own what is at the top
            return cls()
        files = filter(filenames.is_tokenizer_file, manifest.list_files(folder))
        return cls(tokenizer={file: (folder / file).read_bytes() for file in files}, weights=stamps_of_weights(folder))


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The contents of a checkpoint's tokenizer files and generation config, from its folder or else its header."""
    companions = checkpoint.source.companions
    found = {name: companions[name].read_bytes() for name in manifest.companions(companions)}
    with suppress(CheckpointError):  # a model runs on token ids without a tokenizer, and a save says that it has none
        found |= extras.embedded_files(checkpoint)
    return found


def stamps_of_weights(folder: Path) -> frozenset[mapping.Origin]:
    return frozenset(mapping.Origin.of(folder.resolve() / name) for name in manifest.model_files(folder))


def companions_for(folder: Path, origin: Origin, scratch: Path, is_gguf: bool) -> tuple[dict[str, Path], list[str]]:
    """The files to write to `folder` beside the model's weights and configs, by their names there; and notes on them.

    Raises:
        CheckpointError: if what is in `folder` would change the model, or would be left without its own files.
    """
    names, replaced = manifest.list_files(folder), replacing.replaced_files(folder, is_gguf)
    holds_other = bool(replaced) and origin.weights.isdisjoint(stamps_of_weights(folder))
    _check_folder(folder, names, replaced, is_gguf)
    own, notes = _own_tokenizer(origin, scratch), []
    found = {name: folder / name for name in names if filenames.is_tokenizer_file(name) and not holds_other}
    if any(map(filenames.is_vocabulary, found)):  # the user's, which may have been changed along with the model
        is_shared = not replaced and any(map(_is_model, names))
        common = filter(filenames.is_vocabulary, own.keys() & found.keys())
        if is_shared and not any(_is_same(own[name], found[name]) for name in common):
            raise CheckpointError(
                f"save_pretrained: {folder} has the tokenizer of a model in another format, which is not known to be "
                "this model's",
                "choose another folder",
            )
        own = {name: path for name, path in own.items() if "processor" in name}
    companions = own | found

    for name, file in origin.companions.items():
        is_intact = file.path.exists() and mapping.Origin.of(file.path).stamp == file.stamp
        if name not in names and is_intact:
            companions[name] = file.path
        elif name not in names:
            notes.append(f"Left out (changed or removed since the model was loaded): {name}.")
        elif holds_other and name.endswith(_READ_BY_LOADERS) and not (is_intact and _is_same(file.path, folder / name)):
            raise CheckpointError(
                f"save_pretrained: {folder / name} belongs to the model that is there, and this model has another file "
                "of that name",
                "remove it, or choose another folder",
            )
    if not any(map(filenames.is_vocabulary, companions)):
        notes.append("No tokenizer was saved, since none is known for this model.")
    return companions, notes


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
    if stale := [name for name in manifest.DOCUMENTS[1:] if name in names]:
        raise CheckpointError(
            f"save_pretrained: {folder / stale[0]} belongs to another model, and would be read as this one's",
            "move it, or choose another folder",
        )


def _is_model(name: str) -> bool:
    file = filenames.weight_file(name)
    return bool(file and not file.folder and file.has_model_stem)


def _is_read_with_config(name: str) -> bool:
    """Whether these weights are whole, or an index of shards, so that a loader could open them."""
    file = filenames.weight_file(name)
    return bool(file and not file.is_one_of_several)


def _is_same(one: Path, other: Path) -> bool:
    return filecmp.cmp(one, other, shallow=False)


def _own_tokenizer(origin: Origin, scratch: Path) -> dict[str, Path]:
    if origin.repository:
        return hub.fetch_tokenizer(*origin.repository)
    for name, content in origin.tokenizer.items():
        (scratch / name).parent.mkdir(exist_ok=True)
        (scratch / name).write_bytes(content)
    return {name: scratch / name for name in origin.tokenizer}
