"""Reads the modelopt dialect."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from narrowfloat import architectures
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays.array import Array, swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Tensor, TensorSpec
from narrowfloat.checkpoints.dialects import attention, companions, parts
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.dialects.modelopt.spec import (
    ALGORITHMS,
    CACHES,
    DOCUMENT,
    MIXED,
    STACK_ALGORITHMS,
    Algorithm,
)
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme

_OTHER_NAMES = {"FP8_BLOCK_SCALES": "FP8_PB_WO", "FP4": "NVFP4"}
_UNSUPPORTED_SUFFIXES = (".k_bias", ".v_bias", ".q_scale", "output_scale", "input_scale", "_amax", "_lora_a", "_lora_b")


def recognizes(source: Source) -> bool:
    return DOCUMENT in source.documents or bool(_flat_settings(source))


def lacks(source: Source) -> str | None:
    has_names = any(name.endswith("weight_scale") for name in source.tensors)
    return f"an {DOCUMENT}, or a config with the quant_method 'modelopt'" if has_names else None


def read(source: Source) -> Reading:
    settings = _settings(source)
    entries: dict[str, Entry] = {}
    if settings.get("quant_algo") not in (None, MIXED):
        _algorithm(source, settings)  # an unknown algorithm gives a clearer error than a wrong shape
    for module in parts.modules_with(source, ".weight_scale"):
        if not companions.overrule(source, module, _declared_scheme(source, settings, module)):
            entries |= _entries(source, settings, module, f"{module}.weight", f"{module}.")
    for module in parts.modules_with(source, "_weight_scale"):
        entries |= _entries(source, settings, module, module, f"{module}_")
    entries |= companions.remaining(source, entries)
    entries |= attention.scales(source, entries)
    if any(entry.scheme and entry.scheme.tensor_scaled for entry in entries.values()):
        _check_plain_layout(source)

    taken = {part for entry in entries.values() for part in entry.parts}
    taken.update(records := companions.records(source, entries))
    for name, tensor in source.tensors.items():
        is_bare_stack = tensor.spec.dtype in ("U8", "F8_E4M3") and is_experts_parameter(name)
        if name not in taken and is_bare_stack:
            parts.stored(source, f"{name}_weight_scale", name)
        if name not in taken and name.endswith(_UNSUPPORTED_SUFFIXES):
            raise CheckpointError(f"{source.path}: {name!r} has no meaning that we know in modelopt", AS_STORED)
    return Reading(entries, records, kv_cache=_kv_cache(source, settings))


def _flat_settings(source: Source) -> Mapping[str, Any]:
    """Returns config.json's quantization settings if ModelOpt wrote them. Early releases set no `quant_method`."""
    found = parts.quantization_config(source)
    producer = found.get("producer")
    maker = found.get("quant_method") or found.get("quant_library")
    maker = maker or (isinstance(producer, dict) and producer.get("name"))
    return found if str(maker).lower().startswith("modelopt") else {}


def _settings(source: Source) -> Mapping[str, Any]:
    flat = _flat_settings(source)
    flat = flat.get("quantization", flat)
    own = source.documents.get(DOCUMENT, {})
    own = own.get("quantization", own)
    for key in ("quant_algo", "group_size", "quantized_layers"):
        if flat.get(key) and own.get(key) and _differ(flat[key], own[key]):
            raise CheckpointError(
                f"{source.path}: {manifest.CONFIG} and {DOCUMENT} differ in their {key}", "remove the stale setting"
            )
    return {**flat, **{key: value for key, value in own.items() if value is not None}}


def _differ(one: Any, other: Any) -> bool:
    """Whether two settings contradict each other. What only one of them mentions is no contradiction."""
    if isinstance(one, dict) and isinstance(other, dict):
        return any(_differ(one[key], other[key]) for key in one.keys() & other.keys())
    return _name(one) != _name(other)


def _name(setting: Any) -> str:
    name = str(setting).upper()
    return _OTHER_NAMES.get(name, name)


def _algorithm(source: Source, settings: Mapping[str, Any]) -> Algorithm:
    if (found := ALGORITHMS.get(_name(settings.get("quant_algo")))) is None:
        raise CheckpointError(
            f"{source.path} has the quant_algo {settings.get('quant_algo')!r}, and only {', '.join(ALGORITHMS)} "
            "are understood",
            "start from the original model",
        )
    across, along = found.weights.block
    if along is None or (size := settings.get("group_size") or along) == along:
        return found
    return found._replace(weights=_with(found.weights, (size if across == along else 1, size), found.weights.scale))


@cache
def _with(scheme: Scheme, block: tuple[int | None, int | None], scale: DType) -> Scheme:
    return replace(scheme, block=block, scale=scale)


def _settings_of(source: Source, settings: Mapping[str, Any], module: str, prefix: str) -> Mapping[str, Any]:
    """Returns one module's settings. Experts may be listed under their parent module."""
    if not settings:
        return _infer_settings(source, prefix)
    if settings.get("quant_algo") != MIXED:
        return settings
    listed, name = settings["quantized_layers"], module
    while name and name not in listed:
        name = name.rpartition(".")[0]
    if not name:
        raise CheckpointError(f"{source.path}: {module!r} has scales, but is not among the quantized_layers", "add it")
    found: Mapping[str, Any] = listed[name]
    return found


def _declared_scheme(source: Source, settings: Mapping[str, Any], module: str) -> Scheme | None:
    try:
        own = _settings_of(source, settings, module, f"{module}.")
    except CheckpointError:
        return None
    return _algorithm(source, own).weights


def _infer_settings(source: Source, prefix: str) -> Mapping[str, Any]:
    """Infers settings without a config. Block-scaled FP8 is refused, because its block size is ambiguous."""
    scales, is_static = source.tensors[f"{prefix}weight_scale"].spec, f"{prefix}input_scale" in source.tensors
    if scales.dtype == "F8_E4M3":
        return {"quant_algo": "NVFP4"}
    if scales.dtype == "U8":
        is_packed = f"{prefix}weight" in source.tensors and source.tensors[f"{prefix}weight"].spec.dtype == "U8"
        return {"quant_algo": "MXFP8" if not is_packed else "W4A8_MXFP4_FP8" if is_static else "W4A16_MXFP4"}
    if len(scales.shape) > 1:
        raise CheckpointError(
            f"{source.path}: the block size of '{prefix}weight_scale' is unknown", f"restore {DOCUMENT}"
        )
    return {"quant_algo": "FP8" if scales.size == 1 else "FP8_PER_CHANNEL_PER_TOKEN"}


def _entries(source: Source, settings: Mapping[str, Any], module: str, elements: str, prefix: str) -> dict[str, Entry]:
    """Returns the entries for a weight and any input scale. Without that scale, a static algorithm is weight-only."""
    settings = _settings_of(source, settings, module, prefix)
    algorithm, scales, inputs = _algorithm(source, settings), f"{prefix}weight_scale", f"{prefix}input_scale"
    scheme, has_inputs = algorithm.weights, inputs in source.tensors
    if not scheme.scale.is_narrow and (dtype := parts.scale_dtype(source, scales, elements)) in parts.ORDINARY_SCALES:
        scheme = _with(scheme, scheme.block, dtype)
    expected = "F8_E4M3" if scheme.element.bits == 8 else "U8"  # or its INT8 would pass for FP8's bytes
    if (found := parts.stored(source, elements, scales).spec.dtype) != expected:
        raise CheckpointError(f"{source.path}: {elements!r} is {found}, where {scheme} has {expected}", AS_STORED)
    names = elements, scales, f"{scales}_2" if scheme.tensor_scaled else None
    if elements != module:
        entry = parts.weight_entry(source, scheme, *names)
    elif str(settings["quant_algo"]).upper() not in STACK_ALGORITHMS:
        raise CheckpointError(
            f"{source.path}: the stacked experts {module!r} are {settings['quant_algo']}, whose scales may not run "
            f"along their inputs",
            "export them as FP8 or NVFP4",
        )
    else:
        entry = _stack_entry(source, scheme, *names)
    activations = algorithm.activations if has_inputs or not algorithm.is_static else None
    entries = {f"{module}.weight": replace(entry, activations=activations)}
    if has_inputs:
        entries[f"{module}.input_scale"] = parts.scale_entry(source, inputs)
    return entries


def _stack_entry(source: Source, scheme: Scheme, elements: str, scales: str, tensor_scale: str | None) -> Entry:
    data, scale_data = parts.stored(source, elements, scales), source.tensors[scales]
    is_known = architectures.find(source.config).is_transposed_stack(elements, source.tensors)
    if len(data.spec.shape) == 3 and not is_known:
        if scheme.tensor_scaled:  # the scales are fewer along the axis of the inputs
            is_known = data.spec.shape[-1:] == scale_data.spec.shape[-1:]
            if not is_known:
                return parts.weight_entry(source, scheme, elements, scales, tensor_scale)
        elif companions.is_transposed_pair(source, elements) is not None:
            return companions.read(source, elements, scales, companions.WHOLE)[f"{elements}.weight"]
    if len(data.spec.shape) != 3 or not is_known:
        raise CheckpointError(
            f"{source.path}: {elements!r} is not known to be the stacked experts of gpt-oss or Llama 4, so the order "
            f"of its axes would be a guess",
            f"restore the model_type in {manifest.CONFIG}, or {AS_STORED}",
        )
    untransposed = {name: source.tensors[name] for name in (scales, tensor_scale) if name in source.tensors}
    for name in (elements, scales) if scheme.tensor_scaled else (elements,):
        tensor = source.tensors[name]
        untransposed[name] = replace(tensor, spec=TensorSpec(tensor.spec.dtype, swap_last(tensor.spec.shape)))
    entry = parts.weight_entry(replace(source, tensors=untransposed), scheme, elements, scales, tensor_scale)
    return replace(entry, read=partial(_read_stack, entry, data, scale_data))


def _read_stack(entry: Entry, elements: Tensor, scales: Tensor) -> Quantized:
    """Transposes a stack's bytes. `entry` has the right shapes, but reads the bytes in their stored order."""
    value = entry.read()
    data = Array.from_bytes(
        parts.transpose_bytes(elements.data.reshape(elements.spec.shape)), value.scheme.element, value.shape
    )
    if not value.scheme.tensor_scaled:
        return Quantized(data, value.scales, value.scheme)
    blocks = parts.transpose_bytes(scales.data.reshape(scales.spec.shape)).view(value.scheme.scale.numpy)
    return Quantized(data, blocks, value.scheme, tensor_scale=value.tensor_scale)


def _check_plain_layout(source: Source) -> None:
    is_marked = source.metadata.keys() & {"_quantization_metadata", "quantization_config"}
    producer = source.documents.get(DOCUMENT, {}).get("producer")
    is_ours = isinstance(producer, dict) and producer.get("written_by") == "narrowfloat"
    if is_marked or ("_diffusers_version" in (source.config or {}) and not is_ours):
        raise CheckpointError(
            f"{source.path} is a diffusion model, whose NVFP4 scales may be padded or swizzled without its "
            "files saying so",
            f"if it is for ComfyUI pass {option('dialect', 'comfyui')}, or else {AS_STORED}",
        )


def _kv_cache(source: Source, settings: Mapping[str, Any]) -> Scheme | None:
    found = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(found, dict) and found.get("type") == "float":
        found = {8: "FP8", 4: "NVFP4"}.get(found.get("num_bits", 0), found)
    if str(found).upper() in ("NONE", "AUTO"):
        return None
    if found and str(found).upper() not in CACHES:
        raise CheckpointError(
            f"{source.path} has a KV cache in {found!r}, and only {' and '.join(CACHES)} are understood", AS_STORED
        )
    return CACHES.get(str(found).upper())
