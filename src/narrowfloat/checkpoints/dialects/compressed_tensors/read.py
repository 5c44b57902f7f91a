"""Reads the compressed-tensors dialect."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.architectures.roles import is_embedding
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.dialects import attention, companions, parts
from narrowfloat.checkpoints.dialects.compressed_tensors.spec import (
    EXACT_TENSOR_SCALES,
    METHOD,
    Targets,
    from_arguments,
)
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources.opening import AS_STORED, RESTORE, Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import schemes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme

_SCALES = ("input_scale", "input_global_scale", "output_scale", "q_scale", "k_global_scale", "v_global_scale")


class _Group(NamedTuple):
    weights: Scheme
    activations: Scheme | None
    has_input_scale: bool


def recognizes(source: Source) -> bool:
    config = parts.quantization_config(source)
    method = config.get("quant_method")
    return method in (METHOD, "sparseml") or (method is None and "config_groups" in config and "format" in config)


def lacks(source: Source) -> str | None:
    has_parts = any(name.endswith((".weight_packed", ".weight_scale")) for name in source.tensors)
    is_other = any(name.endswith(".weight_scale_2") for name in source.tensors)
    return "a config.json with its quantization_config" if has_parts and not is_other else None


def read(source: Source) -> Reading:
    config = parts.quantization_config(source)
    if (method := config.get("quant_method", METHOD)) not in (METHOD, "sparseml"):
        raise CheckpointError(
            f"{source.path} has the quant_method {method!r}, not {METHOD!r}", "name another dialect, or none"
        )
    group_of = _groups_from_config(source, config) if config else partial(_infer_group, source)
    entries: dict[str, Entry] = {}
    modules = [*parts.modules_with(source, ".weight_scale"), *parts.modules_with(source, ".weight_packed")]
    for module in dict.fromkeys(modules):
        try:
            group = group_of(module)
        except CheckpointError:
            if companions.overrule(source, module, None):
                continue
            raise
        if companions.overrule(source, module, group.weights):
            continue
        entries[f"{module}.weight"] = _weight(source, module, group)
        if group.activations and group.has_input_scale:
            is_global = group.activations.tensor_scaled
            name = f"{module}.input_global_scale" if is_global else f"{module}.input_scale"
            parts.stored(source, name, module)
            entries[f"{module}.input_scale"] = parts.scale_entry(source, name, "divisor" if is_global else "multiplier")
    entries |= _with_exact_tensor_scales(source, entries) | companions.remaining(source, entries)
    entries |= attention.scales(source, entries)
    parts.refuse_surplus(source, entries, _SCALES)
    return Reading(entries, _zero_points(source), _kv_cache(source, config.get("kv_cache_scheme")))


def _with_exact_tensor_scales(source: Source, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns new entries for the weights whose exact multiplier, before rounding to a divisor, is in the header."""
    text, found = source.metadata.get(EXACT_TENSOR_SCALES, "{}"), {}
    for name, value in jsonfile.parse_object(text.encode(), f"{source.path}: {EXACT_TENSOR_SCALES}").items():
        entry, exact = entries.get(name), GlobalScale(np.array(value, np.float32))
        if entry and entry.factor and np.array_equal(exact.to("divisor"), entry.factor().values):
            read = partial(_read_with_tensor_scale, entry.read, exact)
            found[name] = replace(entry, read=read, factor=partial(replace, exact), form="multiplier")
    return found


def _read_with_tensor_scale(read: Callable[[], Quantized], global_scale: GlobalScale) -> Quantized:
    return assemble(read(), tensor_scale=global_scale.values)


def _groups_from_config(source: Source, config: Mapping[str, Any]) -> Callable[[str], _Group]:
    """Returns a function that gives each module's config group."""
    is_sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    for what, key, is_set in (
        ("stored sparsely", "sparsity_config", is_sparse),
        ("pruned", "moe_sparsity_config", config.get("moe_sparsity_config")),
        ("rotated", "transform_config", config.get("transform_config")),
    ):
        if is_set:
            raise CheckpointError(f"{source.path} is {what} (it has a {key}), which is not understood", AS_STORED)
    groups: dict[str, _Group] = {}
    for name, declared in (config.get("config_groups") or {}).items():
        if group := _group(source, name, declared, config):
            groups |= dict.fromkeys(declared["targets"], group)
    targets, ignored, distinct = Targets(groups), Targets(config.get("ignore") or ()), set(groups.values())

    def group_of(module: str) -> _Group:
        kind = "Embedding" if is_embedding(module) else "Linear"
        if reason := ignored.match(module, kind):
            raise CheckpointError(
                f"{source.path}: {module!r} has scales, but the config ignores {reason!r}", "correct the config"
            )
        if target := targets.match(module, kind):
            return groups[target]
        if len(distinct) == 1:  # a target may be a custom class, or a name that exists only after loading
            return next(iter(distinct))
        raise CheckpointError(f"{source.path}: {module!r} has scales, but no config group targets it", "add it to one")

    return group_of


def _group(source: Source, name: str, declared: Any, config: Mapping[str, Any]) -> _Group | None:
    where = f"{source.path}: in the config group {name!r}, the"
    if not isinstance(declared, dict):
        raise CheckpointError(f"{where} schemes are not spelled out", "save the model with compressed-tensors")
    weights, inputs = declared.get("weights"), declared.get("input_activations")
    if not weights and all(str(target).endswith(("Attention", "self_attn$")) for target in declared["targets"]):
        return None  # its scales are those of queries, keys and values
    if declared.get("output_activations") or (inputs and not weights):
        which = "outputs" if declared.get("output_activations") else "inputs alone"
        raise CheckpointError(f"{where} {which} are quantized, which is not understood", AS_STORED)
    if not weights:
        return None
    stored_as = declared.get("format") or config.get("format")
    scheme = from_arguments(
        f"{where} weights", weights, None if stored_as in ("mixed-precision", "dense") else stored_as
    )
    if not inputs:
        return _Group(scheme, None, False)
    activations, dynamic = from_arguments(f"{where} activations", inputs), inputs.get("dynamic", False)
    if not dynamic and activations != schemes.fp8_tensor:
        raise CheckpointError(f"{where} activations have fixed block scales, which is not understood", AS_STORED)
    return _Group(scheme, activations, dynamic is not True)


def _infer_group(source: Source, module: str) -> _Group:
    """Infers a group without a config. FP8 block sizes cannot be inferred, because the last block may be partial."""
    packed, scales = (
        source.tensors.get(f"{module}.weight_packed"),
        parts.stored(source, f"{module}.weight_scale", module),
    )
    if packed and f"{module}.weight_global_scale" in source.tensors:
        scheme = schemes.nvfp4
    elif packed:
        scheme = schemes.mxfp6 if packed.spec.size == 24 * scales.spec.size else schemes.mxfp4
    elif scales.spec.dtype == "U8":
        scheme = schemes.mxfp8
    elif scales.spec.size == 1:
        scheme = schemes.fp8_tensor
    elif scales.spec.shape == (*parts.stored(source, f"{module}.weight", module).spec.shape[:-1], 1):
        scheme = schemes.fp8_row
    else:
        raise CheckpointError(
            f"{source.path}: the block size of {module!r} would be a guess", "restore the config.json that gives it"
        )
    for name, activations in (("input_global_scale", schemes.nvfp4), ("input_scale", schemes.fp8_tensor)):
        if f"{module}.{name}" in source.tensors:
            return _Group(scheme, activations, True)
    return _Group(scheme, None, False)


def _weight(source: Source, module: str, group: _Group) -> Entry:
    scheme, name = group.weights, f"{module}.weight"
    if name in source.tensors and (dtype := FLOATS.get(source.tensors[name].spec.dtype)) and not dtype.is_narrow:
        status = parts.quantization_config(source).get("quantization_status")
        raise CheckpointError(
            f"{source.path}: {name!r} has scales but is still {dtype} (the quantization_status is {status!r})",
            f"save the model with save_compressed=True, or {AS_STORED}",
        )
    elements, expected = (name, "F8_E4M3") if scheme.element.bits == 8 else (f"{name}_packed", "U8")
    if (found := parts.stored(source, elements, f"{name}_scale").spec.dtype) != expected:
        raise CheckpointError(f"{source.path}: {elements!r} is {found}, where {scheme} has {expected}", AS_STORED)
    if not scheme.scale.is_narrow and (scale := parts.scale_dtype(source, f"{name}_scale", elements)).bits > 8:
        scheme = _with_scale(scheme, scale)
    divisor = f"{name}_global_scale" if scheme.tensor_scaled else None
    convention: ScaleConvention = "divisor" if divisor else "multiplier"
    return parts.weight_entry(
        source, scheme, elements, f"{name}_scale", divisor, convention=convention, activations=group.activations
    )


@cache
def _with_scale(scheme: Scheme, scale: DType) -> Scheme:
    return replace(scheme, scale=scale)


def _kv_cache(source: Source, declared: Mapping[str, Any] | None) -> Scheme | None:
    if not declared:
        return None
    scheme, dynamic = (
        from_arguments(f"{source.path}: the cached keys and values", declared),
        declared.get("dynamic", False),
    )
    if dynamic is not True and scheme != schemes.fp8_tensor:
        raise CheckpointError(
            f"{source.path} has a {scheme} cache with fixed scales, which is not understood", AS_STORED
        )
    if dynamic is not True and not any(parts.modules_with(source, ".k_scale")):
        raise CheckpointError(f"{source.path} has a static kv_cache_scheme but no k_scale", RESTORE)
    return scheme


def _zero_points(source: Source) -> list[str]:
    """Returns the names of the all-zero zero points, which older writers store even for symmetric schemes."""
    names = [name for name in source.tensors if name.endswith("_zero_point")]
    for name in names:
        if source.tensors[name].data.any():
            raise CheckpointError(
                f"{source.path}: the zero point {name!r} is not zero", "start from the original model"
            )
    return names
