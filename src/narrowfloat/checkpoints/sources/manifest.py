"""Which of a folder's files make up a model. The same rules serve a folder here and a repository on the hub."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from narrowfloat.checkpoints.containers import gguf
from narrowfloat.checkpoints.sources import leftovers
from narrowfloat.checkpoints.sources.filenames import MODEL_STEMS, PICKLES, WeightFile, weight_file
from narrowfloat.checkpoints.sources.filenames import is_tokenizer_file as is_tokenizer_file
from narrowfloat.checkpoints.sources.leftovers import ADAPTER_CONFIG
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
GGUF = "model.gguf"
INDEX = WEIGHTS + ".index.json"
CALIBRATION = "narrowfloat_calibration.json"
DOCUMENTS = (CONFIG, "hf_quant_config.json", CALIBRATION)
"""The files that say what the weights mean."""
NOT_FOR_TRANSFORMERS = (
    "transformers would load wrong values from this checkpoint; use narrowfloat.torch.from_pretrained"
)
"""A value for the config's `transformers_weights` that names no file, and so stops transformers."""
SHARD = re.compile(r"-(\d+)-of-(?!0*1\.)(\d+)\.safetensors$", re.IGNORECASE)

DIFFUSERS_STEM = "diffusion_pytorch_model"
_LOADERS_STEMS = ("model", DIFFUSERS_STEM)
_VARIANTS = ("", "fp32", "bf16", "fp16")  # in the order in which they are looked for
_NO_PART = re.compile(
    r"(^|/)(\.(git|hg|svn|cache|huggingface|venv|ipynb_checkpoints|DS_Store)|__pycache__|\._[^/]*|\.[^/]*\.partial)(/|$)"
)

Fetch = Callable[[str], Path]
"""Gives one of a folder's files by its relative name, downloading it if need be."""


@dataclass(frozen=True)
class Manifest:
    """The part that each file of a folder has. All names are relative to the folder.

    Attributes:
        entry: the file that holds the weights or lists them, or else the first shard.
        weight_map: what `entry` lists, if it is an index.
        weights: the files of tensors. One that the index lists may be missing.
        documents: the file for each of `DOCUMENTS` that there is.
        companions: the files to carry over, by their names in a copy.
        left_out: the reason for each file that is neither read nor carried over.
        stem: what the weights' files are called in a copy.
        adapter: the config of a PEFT adapter that loaders would apply to the model.
    """

    entry: str
    weight_map: dict[str, str]
    weights: list[str]
    documents: dict[str, str]
    companions: dict[str, str]
    left_out: dict[str, str]
    stem: str = "model"
    adapter: str | None = None


def survey(where: str, names: Iterable[str], fetch: Fetch, named: str | None = None) -> Manifest:
    """Sorts the files of the folder `where`. `named` is the file of weights or the index that the user chose."""
    names = sorted(name for name in names if not _NO_PART.search(name))
    documents = {document: name for document in DOCUMENTS if (name := _find(document, names))}
    has_safetensors = any(file.suffix == "safetensors" for file in _weight_files([named] if named else names))
    config = _config(names, fetch) if has_safetensors else {}
    entry = named or entry_point(where, names, config)
    weight_map = read_index(fetch(entry)) if is_index(entry) else {}
    weights, reasons = shards(entry, weight_map, names), {}
    if entry.lower().endswith(".gguf"):  # which has its own config
        reasons = {
            documents.pop(each): "the GGUF file has its own config" for each in DOCUMENTS[:2] if each in documents
        }
    others = set(names) - {entry, *weights, *documents.values(), *reasons}
    reasons |= leftovers.left_out(others, entry, config, fetch)
    carried = {_name_in_copy(name, others): name for name in sorted(others - reasons.keys())}
    own = weight_file(entry)
    stem = DIFFUSERS_STEM if own and own.stem == DIFFUSERS_STEM else "model"
    adapter = None if named else _find(ADAPTER_CONFIG, names)
    return Manifest(entry, weight_map, weights, documents, carried, reasons, stem, adapter)


def other_files(names: Iterable[str], fetch: Fetch) -> tuple[list[str], dict[str, str]]:
    """Returns the companions and the left-out files of a model whose weights another program has read."""
    others = {name for name in names if not _NO_PART.search(name) and name not in DOCUMENTS}
    reasons = leftovers.left_out(others, "", jsonfile.read_object(fetch(CONFIG)), fetch)
    own = {file.name for file in _weight_files(reasons) if file.family == ("", "model", "", "safetensors")}
    return sorted(others - reasons.keys()), {name: why for name, why in reasons.items() if name not in own}


def list_files(folder: Path) -> list[str]:
    """The relative names of all that `folder` holds. A subfolder that cannot be entered is named as a file is."""
    names, pending = [], [(folder, "", {folder.resolve()})]
    while pending:
        current, prefix, ancestors = pending.pop()
        for path in current.iterdir():
            if _NO_PART.search(path.name):
                continue
            is_open = os.access(path, os.R_OK | os.X_OK) and path.is_dir()
            if is_open and not any(each.is_relative_to(path.resolve()) for each in ancestors):  # a link may lead back
                pending.append((path, f"{prefix}{path.name}/", ancestors | {path.resolve()}))
            else:
                names.append(prefix + path.name)
    return sorted(names)


def model_files(folder: Path) -> list[str]:
    """The weights and the index that loaders would read in `folder`, or [] if it holds no model of theirs.

    These are safetensors files, or else model.gguf. A variant, a pickle or a file with a name of its own never counts.
    """
    names = [path.name for path in folder.glob("*") if not path.is_dir()]
    files = [file for file in _weight_files(names) if file.stem in _LOADERS_STEMS and not file.variant]
    try:
        config = _config(names, folder.joinpath)
    except CheckpointError:
        config = {}
    try:
        entry = _configured_weights(str(folder), config) or entry_point(str(folder), [file.name for file in files])
        weights = shards(entry, read_index(folder / entry) if is_index(entry) else {}, names)
    except (CheckpointError, FileNotFoundError):
        return []
    return sorted(name for name in {entry, *weights} if weight_file(name) and (folder / name).is_file())


def of_file(where: str, name: str, names: Collection[str], fetch: Fetch, may_be_shard: bool = False) -> Manifest | None:
    """The manifest of the file `name` on its own, or None if it opens with its folder, `where`, which holds `names`."""
    file = weight_file(name)
    if name.lower().endswith(".json") and not is_index(name):
        raise CheckpointError(f"{where}/{name} is not a file of tensors", "pass one, or the model's folder")
    if file and file.suffix == "safetensors" and file.is_one_of_several:
        if not may_be_shard:
            raise CheckpointError(f"{where}/{name} is one shard of several", "pass the folder that holds them all")
    elif file and _belongs_to_folder(file, names, fetch):
        return None
    return Manifest(name, {}, gguf.split_names(name), {}, {}, {})


def _belongs_to_folder(file: WeightFile, names: Collection[str], fetch: Fetch) -> bool:
    """Whether `file` holds the weights that its folder describes, and does not just lie beside a model."""
    if file.suffix == "gguf":
        return file.stem == "model" and CALIBRATION in names
    if file.suffix != "safetensors" or file.is_adapter:
        return False
    if file.is_index or not any(_find(document, names) for document in DOCUMENTS):
        return file.is_index
    if file.stem in _LOADERS_STEMS:
        return True
    config_name = _find(CONFIG, names)
    config_path = fetch(config_name) if config_name else None
    try:
        config = jsonfile.read_object(config_path) if config_path else {}
        is_usual = file.has_model_stem or "transformers_weights" in config or _find(ADAPTER_CONFIG, names)
        return bool(is_usual) and entry_point("", names, config) == file.name
    except (CheckpointError, OSError):  # then the folder is no model's
        return False


def entry_point(where: str, names: Collection[str], config: Mapping[str, Any] | None = None) -> str:
    """The file that holds the weights or lists them, or else the first of a whole set of shards.

    As in transformers, the config's `transformers_weights` comes first, and a whole file wins over a stale index.
    """
    if configured := _configured_weights(where, config or {}):
        if configured not in names:
            raise CheckpointError(
                f"{where} lacks {configured}, which its config names as transformers_weights",
                "restore that file, or remove the key",
            )
        return configured
    files = [file for file in _weight_files(names) if not file.folder and not file.is_adapter]
    pickles = [file for file in files if file.suffix in PICKLES and not file.is_index]
    pickled_model = next((file.name for file in pickles if file.has_model_stem), None)
    if candidates := [file for file in files if file.suffix == "safetensors"]:
        best = min(map(_rank, candidates))
        candidates = [file for file in candidates if _rank(file) == best]
        if pickled_model and not candidates[0].has_model_stem:
            raise CheckpointError(
                f"{where} has its model in {pickled_model}, a pickle, which could run code and is never opened",
                f"convert it to safetensors or, if {candidates[0].name} holds the same model, rename that to {WEIGHTS}",
            )
        return _only_model(where, candidates)
    ggufs = [file for file in files if file.suffix == "gguf"]
    ggufs = [file for file in ggufs if not file.stem.startswith("mmproj")] or ggufs
    models = sorted({(file.family, file.shard and file.shard[1]): file.name for file in reversed(ggufs)}.values())
    if len(models) > 1:
        raise CheckpointError(
            f"{where} has {len(models)} GGUF models, such as {models[0]} and {models[1]}",
            f"pass one's file, as in {where}/{models[0]}",
        )
    if models:
        return models[0]
    raise CheckpointError(f"{where} {_why_no_model(where, names, pickled_model, pickles)}")


def _why_no_model(where: str, names: Collection[str], pickled_model: str | None, pickles: list[WeightFile]) -> str:
    adapter = next((file for file in _weight_files(names) if file.is_adapter and not file.folder), None)
    if adapter and not pickled_model:
        return (
            "holds a PEFT adapter and no model; open its base model and call "
            f"narrowfloat.torch.add_lora(model, {where!r}), or merge the two with PEFT's merge_and_unload first. "
            f"For the adapter's own tensors, pass {where}/{adapter.name}"
        )
    nested = [file for file in _weight_files(names) if file.folder and file.suffix in ("safetensors", "gguf")]
    if nested and not pickled_model:
        return f"has weights only in its subfolders; pass one, such as {where}/{nested[0].folder}"
    if pickles:
        return (
            f"has no safetensors file. {pickled_model or pickles[0].name} is a pickle, which could run code and is "
            "never opened; convert it to safetensors"
        )
    return "has no safetensors file, and no GGUF file"


def _rank(file: WeightFile) -> tuple[int, int]:
    stem = MODEL_STEMS.index(file.stem) if file.stem in MODEL_STEMS else len(MODEL_STEMS)
    return stem, _VARIANTS.index(file.variant) if file.variant in _VARIANTS else len(_VARIANTS)


def _only_model(where: str, files: list[WeightFile]) -> str:
    """The entry point of the one model that safetensors files of equal rank make up."""
    indexes = [file for file in files if file.is_index]
    whole = [file for file in files if not file.is_index and not file.shard]
    found = (whole or indexes or files) if files[0].has_model_stem else (indexes or files)
    names = [file.name for file in found]
    if (len(found) == 1 and not found[0].is_one_of_several) or _whole_sets(names) == [names]:
        return names[0]
    if any(file.shard for file in found):
        raise CheckpointError(
            f"{where} has {names[0]} but no {INDEX} to say which files make up the model",
            "restore the index, or pass one whole file",
        )
    raise CheckpointError(
        f"{where} has {names[0]} and {names[1]}, but no {INDEX} to say which files make up the model",
        f"restore the index, or pass one whole file, as in {where}/{names[0]}",
    )


def shards(entry: str, weight_map: Mapping[str, str], names: Collection[str]) -> list[str]:
    """The files to read, given the entry point and what it lists. Those that are listed may not be among `names`.

    Tools that shard a model anew often copy its old index along. If none of the files that an index lists is there,
    the one whole set of shards of its name is the model. A shard that it leaves out of a set is read too.
    """
    if entry.lower().endswith(".gguf"):
        return gguf.split_names(entry)
    listed = {str(PurePosixPath(entry).parent / name) for name in set(weight_map.values())} or {entry}
    listed = {_find(name, names) or name for name in listed}
    if listed.isdisjoint(names) and (index := weight_file(entry)):
        found = _whole_sets(file.name for file in _weight_files(names) if file.family == index.family)
        if len(found) == 1:
            return found[0]
    sets = {(file.family, file.shard[1]) for file in _weight_files(listed) if file.shard}
    more = {file.name for file in _weight_files(names) if file.shard and (file.family, file.shard[1]) in sets}
    return sorted(listed | more)


def _whole_sets(names: Iterable[str]) -> list[list[str]]:
    """The runs of numbered shards that lack none."""
    sets: dict[tuple[object, int], dict[str, int]] = {}
    for file in _weight_files(names):
        if file.shard:
            sets.setdefault((file.family, file.shard[1]), {})[file.name] = file.shard[0]
    return [
        list(numbers)
        for (_, count), numbers in sets.items()
        if len(numbers) == count and set(numbers.values()) == set(range(1, count + 1))
    ]


def companions(names: Iterable[str]) -> list[str]:
    """Those of `names` that belong to a model's tokenizer, or say how it generates."""
    return sorted(name for name in names if is_tokenizer_file(name) or name.lower() == GENERATION_CONFIG)


def is_index(name: str) -> bool:
    file = weight_file(name)
    return file is not None and file.is_index and file.suffix == "safetensors"


def read_index(index: Path) -> dict[str, str]:
    weight_map = jsonfile.read_object(index).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict) and all(isinstance(v, str) for v in weight_map.values())):
        raise CheckpointError(f"{index} should have a weight_map from tensor names to file names")
    for shard in set(weight_map.values()):
        if _leads_outside(shard):
            raise CheckpointError(f"{index} names {shard!r}, which is outside its folder")
    return weight_map


def _configured_weights(where: str, config: Mapping[str, Any]) -> str | None:
    if (name := config.get("transformers_weights")) in (None, NOT_FOR_TRANSFORMERS):
        return None
    file = weight_file(name) if isinstance(name, str) else None
    if file is None or file.suffix != "safetensors" or file.is_adapter or _leads_outside(name):
        raise CheckpointError(
            f"{where}: its config has the transformers_weights {name!r}, which is no model's safetensors file or index "
            "inside the folder",
            "correct the key, or remove it",
        )
    return str(PurePosixPath(name))


def _leads_outside(name: str) -> bool:
    """Judged by name, not by where links lead: every file in the hub's cache is a link out of its folder."""
    path = PureWindowsPath(name)  # knows both separators, and drives
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def _config(names: Collection[str], fetch: Fetch) -> dict[str, Any]:
    name = _find(CONFIG, names)
    return jsonfile.read_object(fetch(name)) if name else {}


def _weight_files(names: Iterable[str]) -> list[WeightFile]:
    return [file for name in sorted(names) if (file := weight_file(name))]


def _find(wanted: str, names: Collection[str]) -> str | None:
    """`wanted` as it is spelt among `names`."""
    return wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)


def _name_in_copy(name: str, names: Collection[str]) -> str:
    """Loaders look for a tokenizer's files in lower case, which matters on most file systems."""
    is_standard = "/" not in name and not name.lower().endswith(".tiktoken") and companions([name])
    return name.lower() if is_standard and name.lower() not in names else name
