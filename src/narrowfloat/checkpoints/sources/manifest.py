"""Decides which of a folder's files make up a model. The same rules serve local folders and hub repositories."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from narrowfloat.checkpoints.containers import gguf
from narrowfloat.checkpoints.sources import left_out_files
from narrowfloat.checkpoints.sources.filenames import MODEL_STEMS, PICKLES, WeightFile, is_tokenizer_file, weight_file
from narrowfloat.checkpoints.sources.left_out_files import ADAPTER_CONFIG
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
GGUF = "model.gguf"
INDEX = WEIGHTS + ".index.json"
CALIBRATION = "narrowfloat_calibration.json"
DOCUMENTS = (CONFIG, "hf_quant_config.json", CALIBRATION)
"""The JSON files that describe the weights."""
NOT_FOR_TRANSFORMERS = (
    "transformers would load wrong values from this checkpoint; use narrowfloat.torch.from_pretrained"
)
"""A value for the config's `transformers_weights` that names no file, and so stops transformers."""

PIPELINE_INDEX = "model_index.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"
_LOADERS_STEMS = ("model", DIFFUSERS_STEM)
_VARIANTS = ("", "fp32", "bf16", "fp16")  # in the order in which they are looked for
_IGNORED = re.compile(
    r"(^|/)(\.(git|hg|svn|cache|huggingface|venv|ipynb_checkpoints|DS_Store)|__pycache__|\._[^/]*|\.[^/]*\.partial)(/|$)"
)

Fetch = Callable[[str], Path]
"""Returns the path of a file, given its relative name, and downloads it first if necessary."""


@dataclass(frozen=True)
class Manifest:
    """A folder's files, classified by purpose. All names are relative to the folder.

    Attributes:
        main_file: the file that holds the weights or lists them, or else the first shard.
        weight_map: what `main_file` lists, if it is an index.
        weights: the weight files. A shard that the index lists is included even if it is missing.
        documents: the actual name of each file in `DOCUMENTS` that the folder has.
        extra_files: the other files to copy with the model, by their names in the copy.
        left_out: the reason for each file that is neither read nor copied.
        stem: the stem of the weight files' names in a copy.
        adapter: the config of a PEFT adapter that loaders would apply to the model.
    """

    main_file: str
    weight_map: dict[str, str]
    weights: list[str]
    documents: dict[str, str]
    extra_files: dict[str, str]
    left_out: dict[str, str]
    stem: str = "model"
    adapter: str | None = None


def of_folder(where: str, names: Iterable[str], fetch: Fetch, named: str | None = None) -> Manifest:
    """Returns the manifest of the folder `where`. `named` is the weight file or index that the user chose, if any."""
    names = sorted(name for name in names if not _IGNORED.search(name))
    if PIPELINE_INDEX in names and not named and not _find(CONFIG, names):
        part = "unet" if any(name.startswith("unet/") for name in names) else "transformer"
        raise CheckpointError(f"{where} is a diffusers pipeline of several models", f"pass one, such as {where}/{part}")
    documents = {document: name for document in DOCUMENTS if (name := _find(document, names))}
    has_safetensors = any(file.suffix == "safetensors" for file in _weight_files([named] if named else names))
    config = _config(names, fetch) if has_safetensors else {}
    main_file = named or find_main_file(where, names, config)
    weight_map = read_index(fetch(main_file)) if is_index(main_file) else {}
    weights, reasons = shards(main_file, weight_map, names), {}
    if main_file.lower().endswith(".gguf"):  # which has its own config
        reasons = {
            documents.pop(each): "the GGUF file has its own config" for each in DOCUMENTS[:2] if each in documents
        }
    others = set(names) - {main_file, *weights, *documents.values(), *reasons}
    reasons |= left_out_files.find(others, main_file, config, fetch)
    carried = {_name_in_copy(name, others): name for name in sorted(others - reasons.keys())}
    own = weight_file(main_file)
    stem = DIFFUSERS_STEM if own and own.stem == DIFFUSERS_STEM else "model"
    adapter = None if named else _find(ADAPTER_CONFIG, names)
    return Manifest(main_file, weight_map, weights, documents, carried, reasons, stem, adapter)


def other_files(names: Iterable[str], fetch: Fetch) -> tuple[list[str], dict[str, str]]:
    """Returns the extra files and the left-out files of a model whose weights another program has read."""
    others = {name for name in names if not _IGNORED.search(name) and name not in DOCUMENTS}
    reasons = left_out_files.find(others, "", jsonfile.read_object(fetch(CONFIG)), fetch)
    own = {file.name for file in _weight_files(reasons) if file.family == ("", "model", "", "safetensors")}
    return sorted(others - reasons.keys()), {name: why for name, why in reasons.items() if name not in own}


def list_files(folder: Path) -> list[str]:
    """Returns the relative names of all files under `folder`. An unreadable subfolder is listed as a file."""
    names, pending = [], [(folder, "", {folder.resolve()})]
    while pending:
        current, prefix, ancestors = pending.pop()
        for path in current.iterdir():
            if _IGNORED.search(path.name):
                continue
            is_open = os.access(path, os.R_OK | os.X_OK) and path.is_dir()
            if is_open and not any(each.is_relative_to(path.resolve()) for each in ancestors):  # a link may lead back
                pending.append((path, f"{prefix}{path.name}/", ancestors | {path.resolve()}))
            else:
                names.append(prefix + path.name)
    return sorted(names)


def model_files(folder: Path) -> list[str]:
    """Returns the weight files and the index that loaders would read in `folder`, or [] if there are none.

    These are safetensors files, or else model.gguf. Variants, pickles and files with nonstandard names never count.
    """
    names = [path.name for path in folder.glob("*") if not path.is_dir()]
    files = [file for file in _weight_files(names) if file.stem in _LOADERS_STEMS and not file.variant]
    try:
        config = _config(names, folder.joinpath)
    except CheckpointError:
        config = {}
    try:
        main_file = _configured_weights(str(folder), config) or find_main_file(
            str(folder), [file.name for file in files]
        )
        weights = shards(main_file, read_index(folder / main_file) if is_index(main_file) else {}, names)
    except (CheckpointError, FileNotFoundError):
        return []
    return sorted(name for name in {main_file, *weights} if weight_file(name) and (folder / name).is_file())


def of_file(where: str, name: str, names: Collection[str], fetch: Fetch, may_be_shard: bool = False) -> Manifest | None:
    """Returns the manifest of the single file `name`, or None if it should be opened with its folder `where`."""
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
    """Whether `file` holds the weights that its folder's config describes, rather than unrelated tensors."""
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
        return bool(is_usual) and find_main_file("", names, config) == file.name
    except (CheckpointError, OSError):  # the folder does not hold a model
        return False


def find_main_file(where: str, names: Collection[str], config: Mapping[str, Any] | None = None) -> str:
    """Returns the file that holds the weights or lists them, or else the first of a complete set of shards.

    As in transformers, the config's `transformers_weights` comes first, and an unsharded file wins over a stale index.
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
    raise _no_model_error(where, names, pickled_model, pickles)


def _no_model_error(
    where: str, names: Collection[str], pickled_model: str | None, pickles: list[WeightFile]
) -> CheckpointError:
    adapter = next((file for file in _weight_files(names) if file.is_adapter and not file.folder), None)
    if adapter and not pickled_model:
        return CheckpointError(
            f"{where} holds a PEFT adapter and no model",
            "open its base model and call "
            f"narrowfloat.torch.add_lora(model, {where!r}), or merge the two with PEFT's merge_and_unload first. "
            f"For the adapter's own tensors, pass {where}/{adapter.name}",
        )
    nested = [file for file in _weight_files(names) if file.folder and file.suffix in ("safetensors", "gguf")]
    if nested and not pickled_model:
        return CheckpointError(
            f"{where} has weights only in its subfolders", f"pass one, such as {where}/{nested[0].folder}"
        )
    if pickles:
        return CheckpointError(
            f"{where} has no safetensors file. {pickled_model or pickles[0].name} is a pickle, which could run code "
            "and is never opened",
            "convert it to safetensors",
        )
    return CheckpointError(f"{where} has no safetensors file, and no GGUF file")


def _rank(file: WeightFile) -> tuple[int, int]:
    stem = MODEL_STEMS.index(file.stem) if file.stem in MODEL_STEMS else len(MODEL_STEMS)
    return stem, _VARIANTS.index(file.variant) if file.variant in _VARIANTS else len(_VARIANTS)


def _only_model(where: str, files: list[WeightFile]) -> str:
    """Returns the main file among safetensors files of equal rank. Raises unless they make up exactly one model."""
    indexes = [file for file in files if file.is_index]
    whole = [file for file in files if not file.is_index and not file.shard]
    found = (whole or indexes or files) if files[0].has_model_stem else (indexes or files)
    names = [file.name for file in found]
    if (len(found) == 1 and not found[0].is_one_of_several) or _complete_shard_sets(names) == [names]:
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


def shards(main_file: str, weight_map: Mapping[str, str], names: Collection[str]) -> list[str]:
    """Returns the weight files to read, given the main file and its weight map. Some may be missing from `names`.

    Tools that reshard a model often copy its old index too. So if none of the listed files exists, the only complete
    set of shards with the index's stem is used. A shard that the index omits from a numbered set is read as well.
    """
    if main_file.lower().endswith(".gguf"):
        return gguf.split_names(main_file)
    listed = {str(PurePosixPath(main_file).parent / name) for name in set(weight_map.values())} or {main_file}
    listed = {_find(name, names) or name for name in listed}
    if listed.isdisjoint(names) and (index := weight_file(main_file)):
        found = _complete_shard_sets(file.name for file in _weight_files(names) if file.family == index.family)
        if len(found) == 1:
            return found[0]
    sets = {(file.family, file.shard[1]) for file in _weight_files(listed) if file.shard}
    more = {file.name for file in _weight_files(names) if file.shard and (file.family, file.shard[1]) in sets}
    return sorted(listed | more)


def _complete_shard_sets(names: Iterable[str]) -> list[list[str]]:
    """Returns the sets of numbered shards from which none is missing."""
    sets: dict[tuple[object, int], dict[str, int]] = {}
    for file in _weight_files(names):
        if file.shard:
            sets.setdefault((file.family, file.shard[1]), {})[file.name] = file.shard[0]
    return [
        list(numbers)
        for (_, count), numbers in sets.items()
        if len(numbers) == count and set(numbers.values()) == set(range(1, count + 1))
    ]


def tokenizer_and_generation_files(names: Iterable[str]) -> list[str]:
    """Returns the tokenizer's files and the generation config among `names`."""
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
            f"{where}: its config has the transformers_weights {name!r}, which is not a model's safetensors file or "
            "index inside the folder",
            "correct the key, or remove it",
        )
    return str(PurePosixPath(name))


def _leads_outside(name: str) -> bool:
    """Whether a name escapes its folder. Links are not resolved, because every file in the hub's cache is one."""
    path = PureWindowsPath(name)  # knows both separators, and drives
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def _config(names: Collection[str], fetch: Fetch) -> dict[str, Any]:
    name = _find(CONFIG, names)
    return jsonfile.read_object(fetch(name)) if name else {}


def _weight_files(names: Iterable[str]) -> list[WeightFile]:
    return [file for name in sorted(names) if (file := weight_file(name))]


def _find(wanted: str, names: Collection[str]) -> str | None:
    """Returns the name in `names` that equals `wanted`, ignoring letter case if there is no exact match."""
    return wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)


def _name_in_copy(name: str, names: Collection[str]) -> str:
    """Returns a tokenizer file's name in lower case, where loaders look for it, and any other name unchanged."""
    is_standard = "/" not in name and not name.lower().endswith(".tiktoken") and tokenizer_and_generation_files([name])
    return name.lower() if is_standard and name.lower() not in names else name
