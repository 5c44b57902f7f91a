"""Which of a folder's other files a copy of the model does without, and why."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.sources.filenames import EXPORTS, PICKLES, WeightFile, weight_file
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZED_KEYS = ("quantization_config", "compression_config", "quantization")
COPY = "another copy of the weights"
_EXPORT, _TRAINING, _ADAPTER = "an export for another runtime", "the state of a training run", "a PEFT adapter"
_BY_NAME = {
    re.compile(r"(original|metal)/.*"): COPY,
    re.compile(r"(.*/)?(onnx|openvino|coreml|tflite|gguf|[^/]*\.mlpackage|[^/]*\.mlmodelc)/.*"): _EXPORT,
    re.compile(r"((tmp-)?checkpoint-\d+|last-checkpoint|global_step\d+)/.*"): _TRAINING,
    re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl|safetensors)"): _TRAINING,
    re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)"): _ADAPTER,
}
_PRECISION = re.compile(r"(fp|bf|int|float|q|w)\d|\d-?bits?|quant|packed|awq|gptq|mlx")  # in a subfolder's name
_ARCHITECTURE_KEYS = ("model_type", "_class_name", "architectures", "hidden_size", "num_hidden_layers", "num_layers")


def left_out(
    names: Collection[str], entry: str, config: dict[str, Any], fetch: Callable[[str], Path]
) -> dict[str, str]:
    """The reason for each of `names` that is not carried over. In case of doubt a file is carried.

    Args:
        names: the folder's files, but for the weights that are read and their documents.
        entry: the file that holds those weights, or lists them.
        fetch: gives a file by its name. Only subfolders' configs are asked for.
    """
    reasons = {name: why for name in names for pattern, why in _BY_NAME.items() if pattern.fullmatch(name.lower())}
    files = [file for name in names if name not in reasons and (file := weight_file(name))]
    for folder in sorted({file.folder for file in files if file.folder}):
        nested = f"{folder}/config.json"
        if nested in names and _PRECISION.search(folder.lower()) and _is_in_other_precision(config, fetch(nested)):
            reasons |= {name: "the same model in another precision" for name in names if name.startswith(f"{folder}/")}
    own = weight_file(entry)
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
    """Of the copies of a stage's weights, its loader reads the one for which this is least."""
    return 0 if file.suffix == "safetensors" else 1 if file.suffix in PICKLES else 2, bool(file.variant)


def _is_in_other_precision(config: dict[str, Any], path: Path) -> bool:
    """Whether the config at `path` is that of a quantized or dequantized copy, rather than of one of the stages."""
    nested: dict[str, Any] = {}
    with suppress(CheckpointError, OSError):  # a stage's files are carried whatever they hold
        nested = jsonfile.read_object(path)
    return (
        bool(config.get("model_type") or config.get("_class_name"))
        and all(nested.get(key) == config.get(key) for key in _ARCHITECTURE_KEYS)
        and any(nested.get(key) != config.get(key) for key in QUANTIZED_KEYS)
    )
