"""The decisions that `quantize` and `convert` both make from headers, before anything is written."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowfloat.architectures import Role, diffusion
from narrowfloat.architectures.families import DIFFUSION
from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.containers.interface import DTYPE_NAMES, TensorSpec
from narrowfloat.checkpoints.dialects import splitting
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import SCALE_NAME, OutputWeight
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import OURS, Verdict
from narrowfloat.checkpoints.loaders.interface import Output, listed
from narrowfloat.checkpoints.loading import Checkpoint, open_checkpoint
from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.sources.opening import (
    QUANTIZED_KEYS,
    TEXT_CONFIGS,
    holds_codes,
    name_dialect,
    quantization_evidence,
)
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme

_LIKE_QUANTIZED_PART = re.compile(r"(scale|biases|zero|g_idx|quant|qweight|packed|blocks|amax)[^.]*$")


def check_no_scale_is_ignored(operation: str, checkpoint: Checkpoint) -> None:
    """Refuses a quantized checkpoint that was opened as "plain", since its elements would be used without scales."""
    source = checkpoint.source
    if checkpoint.dialect == "plain" and holds_codes(source) and (evidence := quantization_evidence(source)):
        raise CheckpointError(
            f"{operation}: {source.path} is quantized ({evidence}), and read as plain its scales would not be applied",
            f"{name_dialect()}, or start from the original model",
        )


def plain_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the model's config without its quantization keys and `transformers_weights`, or {} if it has none."""

    def without(config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in config.items() if key not in (*QUANTIZED_KEYS, "transformers_weights")}

    config = without(checkpoint.config or {})
    return config | {key: without(config[key]) for key in TEXT_CONFIGS if isinstance(config.get(key), dict)}


def model_dtype(checkpoint: Checkpoint) -> DType:
    """Returns the dtype that a loader gives the model: the config's, or else that of most of its unquantized values."""
    config = checkpoint.config or {}
    if (name := config.get("dtype") or config.get("torch_dtype")) is None:
        sizes = Counter({dtypes.bfloat16.name: 0})
        for tensor, entry in checkpoint.entries.items():
            is_wide = entry.dtype in dtypes.ALL_DTYPES.keys() - dtypes.DTYPES.keys()
            if is_wide and not (entry.chunks or SCALE_NAME.search(tensor)):
                sizes[entry.dtype] += entry.size
        name = max(sizes, key=sizes.__getitem__)
    dtype = dtypes.ALL_DTYPES.get(str(name))
    if dtype is None or dtype.is_narrow:
        raise CheckpointError(f"config.json has the dtype {name!r}", "set it to bfloat16, float16 or float32")
    return dtypes.float32 if dtype == dtypes.float64 else dtype


def make_encoder(kind: type[Encoder], checkpoint: Checkpoint, loaders: Sequence[str]) -> Encoder:
    config, dtype = plain_config(checkpoint), model_dtype(checkpoint)
    if config and not is_diffusers(config) and not (config.get("dtype") or config.get("torch_dtype")):
        config["dtype"] = dtype.name  # otherwise loaders use the first float tensor's, which may be a scale
    source = checkpoint.source
    first_file = next((path.absolute() for path in source.files), None)
    encoder = kind(config, dtype, source.extra_files, first_file, source.weights_stem, tuple(loaders) == ("vllm",))
    if not config and diffusion.is_single_file(checkpoint.entries):
        encoder.architecture = DIFFUSION
    return encoder


def documents(checkpoint: Checkpoint, verdict: Verdict) -> dict[str, dict[str, Any]]:
    """Returns the output's JSON files, such as config.json, by name."""
    encoder, model = verdict.output.encoder, verdict.output.stored.model
    if encoder.file_layout.has_index:
        model = replace(model, kept=[*model.kept, *extras.extra_layers(checkpoint)])
    return verdict.with_settings(encoder.documents(model))


def files_from_header(operation: str, checkpoint: Checkpoint, target: str, loaders: Sequence[str]) -> dict[str, bytes]:
    """Returns the tokenizer files to write if the source embeds its tokenizer in its header and the target does not."""
    try:
        return {} if target == checkpoint.dialect else extras.embedded_files(checkpoint)
    except CheckpointError as error:
        if tuple(loaders) == (OURS,):
            return {}
        raise CheckpointError(
            f"{operation}: {error.problem}",
            "put the file in a folder with the model's own tokenizer "
            f"files and pass that folder, or pass {option('loaders', [OURS])} to go without a tokenizer",
        ) from None


def read_back_check(operation: str, output: Output) -> Callable[[Path], None] | None:
    """Returns a check for the finished output if a reader could mistake a kept tensor for part of a quantized one."""
    found = [layer for layer in output.model.kept if _LIKE_QUANTIZED_PART.search(layer.name)]

    def verify(folder: Path) -> None:
        with suppress(CheckpointError):
            written = open_checkpoint(folder)
            if all(each.name in written and not is_calibration(written, each.name) for each in found):
                return
        raise CheckpointError(
            f"{operation}: a reader of {output.dialect} would mistake the model's own {listed(found)} for part of a "
            "quantized tensor",
            f"pass {option('to' if operation == 'convert' else 'dialect', OURS)}",
        )

    return verify if found and output.dialect != OURS else None


def is_diffusers(config: Mapping[str, Any]) -> bool:
    """Whether this is a diffusers config. Its keys are passed to the model's constructor, so we must not add any."""
    return "_class_name" in config


def spec_of(name: str, entry: Entry) -> TensorSpec:
    """Returns the stored dtype and shape of an unquantized entry. A quantized entry gets a float32 placeholder."""
    if entry.scheme:
        return TensorSpec("F32", entry.shape)
    if entry.dtype not in DTYPE_NAMES:
        entry.read()  # raises a more specific error if this release cannot read it
        raise CheckpointError(f"tensor {name!r} is {entry.dtype}, which safetensors has no name for", "use nf.save")
    return TensorSpec(DTYPE_NAMES[entry.dtype], entry.shape)


def classify(checkpoint: Checkpoint) -> list[Layer]:
    specs = {name: spec_of(name, entry) for name, entry in checkpoint.entries.items()}
    return layers.classify(specs, checkpoint.config or {})


def is_calibration(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a tensor is an activation or KV cache scale. Some models have learned vectors with the same names."""
    entries = checkpoint.entries
    if checkpoint.dialect == "plain" or not (match := SCALE_NAME.search(name)) or (entry := entries[name]).scheme:
        return False
    if entry.parts != (name,):  # the dialect's reader renamed it, so it recognized it as a scale
        return True
    if match[1] in ("q", "prob"):
        return entry.factor is not None
    module = name[: match.start()]
    if match[1] == "input":
        weight = entries.get(f"{module}.weight")
        return bool(weight and (weight.activations or entry.size == 1 or entry.shape == weight.shape[:-2]))
    is_pair = f"{module}.k_scale" in entries and f"{module}.v_scale" in entries
    return is_pair and (entry.size == 1 or entry.shape[1:] == (1, 1))


def schemes_for(encoder: Encoder, weight: OutputWeight) -> Sequence[Scheme]:
    """Returns the schemes in which the dialect can store `weight`, given its axis and its transform."""
    if encoder.HOLDS_CONV1D and weight.role is Role.CONV1D and weight.axis == -2 and not weight.transform:
        return [each for each in encoder.schemes(weight) if each.block[0] == each.block[1]]
    is_usual = weight.name.endswith(".weight") and len(weight.shape) > 1 and weight.axis == -1 and not weight.transform
    if not (is_usual or encoder.HOLDS_ANY_TENSOR):
        return ()
    if not splitting.is_split(encoder, weight):
        return encoder.schemes(weight)
    member = splitting.members(encoder, replace(weight, shape=(1, *weight.shape[1:])))[0]
    is_joined = member.shape[0] != weight.shape[1]  # then no block may span the gate's and the up projection's rows
    return [each for each in encoder.schemes(member) if not (is_joined and member.shape[0] % (each.block[0] or 1))]


def to_be_quantized(encoder: Encoder, weight: OutputWeight) -> OutputWeight:
    """Returns `weight` as the quantizer will produce it, with a tensor scale per expert if the dialect has those."""
    scales_each = encoder.SCALES_EACH_EXPERT or splitting.is_split(encoder, weight)
    spans = scales_each and (weight.scheme.tensor_scaled or weight.scheme.block == (None, None))
    return replace(weight, transform=None, per_matrix=spans and len(weight.shape) > 2, convention="multiplier")
