"""Decides which of a folder's files are not copied with the model, and gives the reason for each."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.sources.filenames import EXPORTS, PICKLES, RECIPE, WeightFile, weight_file
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZED_KEYS = ("quantization_config", "compression_config", "quantization")
COPY = "another copy of the weights"
_EXPORT, _TRAINING, _ADAPTER = "an export for another runtime", "the state of a training run", "a PEFT adapter"
_BY_NAME = {
    re.compile(re.escape(RECIPE)): "the recipe that made the source",
    re.compile(r"(original|metal)/.*"): COPY,
    re.compile(r"(.*/)?(onnx|openvino|coreml|tflite|gguf|[^/]*\.mlpackage|[^/]*\.mlmodelc)/.*"): _EXPORT,
    re.compile(r"((tmp-)?checkpoint-\d+|last-checkpoint|global_step\d+)/.*"): _TRAINING,
    re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl|safetensors)"): _TRAINING,
    re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)"): _ADAPTER,
}
_PRECISION = re.compile(r"(fp|bf|int|float|q|w)\d|\d-?bits?|quant|packed|awq|gptq|mlx")  # in a subfolder's name
_ARCHITECTURE_KEYS = ("model_type", "_class_name", "architectures", "hidden_size", "num_hidden_layers", "num_layers")


def find(
    names: Collection[str], main_file: str, config: dict[str, Any], fetch: Callable[[str], Path]
) -> dict[str, str]:
    """Returns the reason for each of `names` that is not copied. A file whose purpose is unknown is copied.

    Args:
        names: the folder's files, except the weights that are read and their configs.
        main_file: the file that holds those weights, or lists them.
        fetch: returns the path of a file, given its name. It is called only for the configs in subfolders.
    """
    reasons = {name: why for name in names for pattern, why in _BY_NAME.items() if pattern.fullmatch(name.lower())}
    files = [file for name in names if name not in reasons and (file := weight_file(name))]
    for folder in sorted({file.folder for file in files if file.folder}):
        nested = f"{folder}/config.json"
        if nested in names and _PRECISION.search(folder.lower()) and _is_in_other_precision(config, fetch(nested)):
            reasons |= {name: "the same model in another precision" for name in names if name.startswith(f"{folder}/")}
    own = weight_file(main_file)
    best: dict[str, tuple[int, bool]] = {}
    for file in files:
        if file.has_model_stem and not file.is_index:
            best[file.folder] = min(_preference(file), best.get(file.folder, _preference(file)))
    for file in files:
        if file.suffix == "gguf" and own and own.suffix == "gguf" and file.stem.startswith("mmproj"):
            continue  # llama.cpp keeps a model's vision tower in this second file
        if file.suffix == "gguf" or (file.suffix in EXPORTS and not file.folder):
            reasons.setdefault(file.name, _EXPORT)
        elif own and file.family[:2] == own.family[:2] and file.suffix in ("safetensors", *PICKLES):
            is_stale = file.family == own.family and (file.is_index or file.shard)
            reasons.setdefault(file.name, "left over from an earlier save" if is_stale else COPY)
        elif file.has_model_stem and (not file.folder or _preference(file) > best.get(file.folder, _preference(file))):
            reasons.setdefault(file.name, COPY)
    return dict(sorted(reasons.items()))


def _preference(file: WeightFile) -> tuple[int, bool]:
    """Returns a sort key for copies of the same weights. Loaders read the copy with the lowest key."""
    return 0 if file.suffix == "safetensors" else 1 if file.suffix in PICKLES else 2, bool(file.variant)


def _is_in_other_precision(config: dict[str, Any], path: Path) -> bool:
    """Whether the config at `path` describes a quantized or dequantized copy of the model, rather than a component."""
    nested: dict[str, Any] = {}
    with suppress(CheckpointError, OSError):  # a component's files are copied even if its config is unreadable
        nested = jsonfile.read_object(path)
    return (
        bool(config.get("model_type") or config.get("_class_name"))
        and all(nested.get(key) == config.get(key) for key in _ARCHITECTURE_KEYS)
        and any(nested.get(key) != config.get(key) for key in QUANTIZED_KEYS)
    )
