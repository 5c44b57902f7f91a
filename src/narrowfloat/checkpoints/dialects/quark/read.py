"""Reads the quark dialect."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from narrowfloat import architectures
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.dialects import attention, companions, parts
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.dialects.quark.spec import ELEMENTS, LayerSettings, TensorSettings, renamed, with_scale
from narrowfloat.checkpoints.entries import Entry, plain_entry
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Scheme, fp8_row, fp8_tensor, mxfp4

_SCALES = {None: dtypes.float32, "float32": dtypes.float32, "e8m0": dtypes.float8_e8m0fnu}
_FOLDED = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth")  # these only change weights
_UNSUPPORTED_SUFFIXES = (
    "input_scale",
    "input_scale_2",
    "output_scale",
    "output_scale_2",
    "bias_scale",
    ".input_rotation",
)
_CACHED = {"k_proj": "k", "v_proj": "v"}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.((?:gate_up|down)_proj)\.(weight|bias|input_scale)")


def recognizes(source: Source) -> bool:
    return parts.quantization_config(source).get("quant_method") == "quark"


def lacks(source: Source) -> str | None:
    has_names = any(name.endswith(".weight_scale") for name in source.tensors)
    return "a config with the quant_method 'quark'" if has_names else None


def read(source: Source) -> Reading:
    config = parts.quantization_config(source) if recognizes(source) else {}
    _check_config(source, config)
    settings_of = _settings(source, config) if config else partial(_infer_settings, source)
    entries: dict[str, Entry] = {}
    for module in parts.modules_with(source, ".weight_scale"):
        settings = settings_of(module)
        if not companions.overrule(source, module, settings.weight and settings.weight.scheme):
            entries |= _entries(source, module, settings)
    entries |= companions.remaining(source, entries)
    scales, kv_cache = _cache(source, config, settings_of)
    entries |= scales
    entries |= attention.scales(source, entries)

    taken = {part for entry in entries.values() for part in entry.parts}
    if name := next(
        (name for name in source.tensors if name.endswith(_UNSUPPORTED_SUFFIXES) and name not in taken), None
    ):
        raise CheckpointError(f"{source.path}: {name!r} has no meaning that we know in quark", AS_STORED)
    architecture = architectures.find(source.config)
    experts = architectures.expert_layout(source.config)
    has_usual_names = experts and any(f".experts.0.{experts.projections[-1]}." in name for name in entries)
    if architecture.model_type == "gpt_oss":
        entries = _with_stacked_experts(source, entries)
    elif replacements := architecture.dialect_names.get("quark"):
        entries |= {name: plain_entry(name, tensor) for name, tensor in source.tensors.items() if name not in taken}
        usual = {theirs: name for name, theirs in replacements.items()}
        entries = {renamed(name, usual): entry for name, entry in entries.items()}
    elif not (architecture.is_decoder or has_usual_names) and any(".experts.0." in name for name in entries):
        layout = f"Quark gives each expert a module, and the usual names for {architecture.model_type} are not known"
        return Reading(entries, kv_cache=kv_cache, foreign_layout=layout)
    return Reading(entries, kv_cache=kv_cache)


def _check_config(source: Source, config: Mapping[str, Any]) -> None:
    if (stored := (config.get("export") or {}).get("weight_format", "real_quantized")) != "real_quantized":
        raise CheckpointError(f"{source.path} has the weight_format {stored!r}", "export it as 'real_quantized'")
    algorithms = config.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if algorithm["name"] not in _FOLDED:
            raise CheckpointError(
                f"{source.path} was made with the algorithm {algorithm['name']!r}, so its weights may mean nothing "
                "on their own",
                "start from the original model",
            )


def _first_match(patterns: Iterable[str]) -> Callable[[str], str | None]:
    """Returns a function that finds the first pattern matching a name. Literal names are looked up in a dict."""
    order = {pattern: number for number, pattern in enumerate(patterns)}
    globs = [pattern for pattern in order if any(sign in pattern for sign in "*?[")]
    any_glob = re.compile("|".join(f"{fnmatch.translate(glob)}()" for glob in globs) or "(?!)")

    def find(name: str) -> str | None:
        match = any_glob.match(name)
        found = [name] * (name in order) + ([globs[match.lastindex - 1]] if match and match.lastindex else [])
        return min(found, key=order.__getitem__, default=None)

    return find


def _settings(source: Source, config: Mapping[str, Any]) -> Callable[[str], LayerSettings]:
    """Returns a function that gives a layer's settings: by its first matching pattern, its type, or the default."""

    def parse(layer: Mapping[str, Any]) -> LayerSettings:
        if layer.get("bias"):
            raise CheckpointError(f"{source.path} has quantized biases, which are not understood", AS_STORED)
        keys = ("weight", "input_tensors", "output_tensors")
        return LayerSettings(*(_parse(source, key, layer[key]) if layer.get(key) else None for key in keys))

    default = parse((config.get("layer_type_quant_config") or {}).get("Linear") or config["global_quant_config"])
    named = {pattern: parse(layer) for pattern, layer in (config.get("layer_quant_config") or {}).items()}
    find = _first_match(named)
    return lambda module: named.get(find(module) or "", default)


def _parse(source: Source, key: str, stages: Any) -> TensorSettings:
    """Parses one tensor's settings. If there are two stages, the second quantizes the scales of the first."""
    first, *rest = stages if isinstance(stages, list) else [stages]
    how, axis, size = first.get("qscheme"), first.get("ch_axis"), first.get("group_size")
    block: schemes.Block | None = None
    if how == "per_tensor":
        block = (None, None)
    elif how == "per_channel" and (axis == 0 if key == "weight" else first["is_dynamic"] and axis in (0, 1)):
        block = (1, None)
    elif how == "per_group" and axis in (-1, 1) and size:
        block = (1, size)
    elif how == "per_block" and first.get("block_size"):
        block = tuple(first["block_size"])
    second = [(stage["dtype"], stage["qscheme"], stage.get("is_scale_quant")) for stage in rest]
    scale = _SCALES.get(first.get("scale_format"))
    if rest:
        is_nvfp4 = second == [("fp8_e4m3", "per_tensor", True)] and scale == dtypes.float32 and how == "per_group"
        scale = dtypes.float8_e4m3fn if is_nvfp4 else None
    if not (first["dtype"] in ELEMENTS and block and scale):
        what = " then ".join(f"{stage['dtype']} {stage.get('qscheme')}" for stage in (first, *rest))
        raise CheckpointError(
            f"{source.path} has its {key} as {what} (ch_axis {axis}, scale_format {first.get('scale_format')}), which "
            "is not understood",
            "start from the original model",
        )
    scheme = Scheme(element=ELEMENTS[first["dtype"]], block=block, scale=scale, tensor_scaled=bool(rest))
    is_dynamic = (rest or [first])[0]["is_dynamic"]
    return TensorSettings(scheme, None if is_dynamic else "_scale_2" if rest else "_scale")


def _infer_settings(source: Source, module: str) -> LayerSettings:
    """Infers settings without a config. FP6 dtypes and FP8 block sizes are ambiguous, so they are refused."""
    name = f"{module}.weight_scale"
    data, scales = parts.stored(source, f"{module}.weight", name).spec, source.tensors[name].spec
    inputs = TensorSettings(fp8_tensor, "_scale") if f"{module}.input_scale" in source.tensors else None
    if data.dtype == scales.dtype == "U8" and data.size == 16 * scales.size:
        return LayerSettings(TensorSettings(mxfp4), inputs)
    if data.dtype == "F8_E4M3" and (scales.size == 1 or (len(scales.shape) == 1 and len(set(data.shape)) > 1)):
        return LayerSettings(TensorSettings(fp8_tensor if scales.size == 1 else fp8_row), inputs)
    raise CheckpointError(f"{source.path}: the scheme of {module!r} would be a guess", f"restore {manifest.CONFIG}")


def _entries(source: Source, module: str, settings: LayerSettings) -> dict[str, Entry]:
    name, scales, inputs = f"{module}.weight", f"{module}.weight_scale", settings.inputs
    if settings.weight is None:
        raise CheckpointError(f"{source.path} has {scales!r}, but its config leaves that weight as it is", AS_STORED)
    scheme = with_scale(settings.weight.scheme, parts.scale_dtype(source, scales, name))
    if scheme.element.bits == 8 and (dtype := parts.stored(source, name, scales).spec.dtype) not in FLOATS:
        raise CheckpointError(f"{source.path}: {name!r} is {dtype}, where its config has {scheme.element}", AS_STORED)
    tensor_scale = f"{scales}_2" if scheme.tensor_scaled else None
    entry = parts.weight_entry(source, scheme, name, scales, tensor_scale, activations=inputs and inputs.scheme)
    if len(entry.shape) != 2 and scheme.block[0] == 1 and scheme.block[1] is None:
        raise CheckpointError(
            f"{source.path}: the channels of {name!r}, of shape {entry.shape}, are not its rows", AS_STORED
        )
    entries = {name: entry}
    if inputs and inputs.suffix:
        parts.stored(source, f"{module}.input{inputs.suffix}", name)
        entries[f"{module}.input_scale"] = parts.scale_entry(source, f"{module}.input{inputs.suffix}")
    return entries


def _cache(
    source: Source, config: Mapping[str, Any], settings_of: Callable[[str], LayerSettings]
) -> tuple[dict[str, Entry], Scheme | None]:
    """Returns the KV cache's scale entries and scheme. A fused projection has one scale for keys and values."""
    group = (config.get("export") or {}).get("kv_cache_group") or []
    own = {key: layer["output_tensors"] for key, layer in (config.get("kv_cache_quant_config") or {}).items()}
    is_cached, find = _first_match([*group, *own] if config else ["*.k_proj", "*.v_proj"]), _first_match(own)
    entries, found = {}, set()
    for module in filter(is_cached, parts.modules_with(source, ".weight")):
        if not config:
            outputs = TensorSettings(fp8_tensor, "_scale") if f"{module}.output_scale" in source.tensors else None
        else:
            pattern = find(module)
            outputs = settings_of(module).outputs or (_parse(source, "cache", own[pattern]) if pattern else None)
        found |= {outputs.scheme} if outputs else set()
        if outputs and outputs.suffix:
            parts.stored(source, f"{module}.output{outputs.suffix}", f"{module}.weight")
            entry = parts.scale_entry(source, f"{module}.output{outputs.suffix}")
            parent, _, last = module.rpartition(".")
            for number, kind in enumerate(_CACHED.get(last, "kv")):
                entries[f"{parent}.{kind}_scale"] = replace(entry, parts=(), nbytes=0) if number else entry
    if len(found) > 1:
        raise CheckpointError(
            f"{source.path} has a cache in {' and '.join(sorted(map(str, found)))} at once", AS_STORED
        )
    return entries, next(iter(found), None)


def _with_stacked_experts(source: Source, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Stacks gpt-oss's per-expert tensors under their canonical names."""
    stacks: dict[tuple[str, str], dict[int, Entry]] = {}
    for name in {**source.tensors, **entries}:
        if match := _EXPERT.fullmatch(name):
            entry = entries.pop(name, None) or plain_entry(name, source.tensors[name])
            stacks.setdefault((f"{match[1]}.{match[3]}", match[4]), {})[int(match[2])] = entry
    count = (source.config or {}).get("num_local_experts")
    for (module, kind), numbered in stacks.items():
        members = [numbered[number] for number in range(count or len(numbered)) if number in numbered]
        kinds = {(each.dtype, each.shape, each.scheme, each.activations) for each in members}
        if len(kinds) != 1 or not len(members) == len(numbered) == (count or len(numbered)):
            raise CheckpointError(
                f"{source.path}: the experts of {module!r} differ in their {kind}, or lack it", AS_STORED
            )
        first, is_transposed = members[0], kind == "weight" and not members[0].scheme
        name = module if is_transposed else f"{module}_bias" if kind == "bias" else f"{module}.{kind}"
        entries[name] = replace(
            first,
            shape=(len(members), *(first.shape[::-1] if is_transposed else first.shape)),
            parts=tuple(part for each in members for part in each.parts),
            nbytes=sum(each.nbytes for each in members),
            read=partial(_read_stack, members, is_transposed),
            per_matrix=bool(first.scheme and (first.scheme.tensor_scaled or first.scheme.block == (None, None))),
            factor=None,
        )
        if is_transposed and first.dtype not in map(str, parts.ORDINARY_SCALES):
            parts.stored(source, f"{first.parts[0]}_scale", first.parts[0])
    return entries


def _read_stack(members: Sequence[Entry], is_transposed: bool) -> Any:
    values = [member.read() for member in members]
    if (scheme := members[0].scheme) is None:
        return np.stack([value.T if is_transposed else value for value in values])
    data = np.stack([value.elements.data for value in values])
    return Quantized(
        Array.from_bytes(data, scheme.element, (len(values), *members[0].shape)),
        np.stack([parts.scales_data(value) for value in values]).view(scheme.scale.numpy),
        scheme,
        tensor_scale=np.stack([value.tensor_scale for value in values]) if scheme.tensor_scaled else None,
    )
