"""MLX, as mlx-lm loads it: `p.weight` is our packed elements viewed as uint32, and `p.scales` is bytes.

Only experts can have a global scale, `p.global_scale`, which is an amax. mlx-lm stacks a block's experts under
`switch_mlp`; if the family has names for single experts, we unstack them on reading and restack them on writing.
Modules in the 8-bit affine mode, which mlx-lm puts beside FP4, are read as floats.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat import architectures
from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import Data, Tensor, TensorSpec, Writer
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, Reading
from narrowfloat.checkpoints.entries import Entry, decoded_entry, plain_entry
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import RESTORE, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import schemes
from narrowfloat.formats.schemes import Scheme

_NVFP4_WITHOUT_GLOBAL_SCALE = replace(schemes.nvfp4, tensor_scaled=False)
_SCHEMES = {"mxfp4": schemes.mxfp4, "mxfp8": schemes.mxfp8, "nvfp4": _NVFP4_WITHOUT_GLOBAL_SCALE}
_MODES = {scheme: mode for mode, scheme in _SCHEMES.items()} | {schemes.nvfp4: "nvfp4"}
_WORDS_PER_BLOCK = {4: "mxfp4", 8: "mxfp8", 2: "nvfp4"}
_AFFINE_PARTS = ("weight", "scales", "biases")
_CHUNK_SIZE = 1 << 21  # elements

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_STACK = re.compile(
    r"(.+)\.(?:switch_mlp|experts\.switch_glu|experts)\.((?:gate|up|down)_proj)\.(weight|scales|biases|global_scale)"
)
_HOLDERS = {"gemma4": "experts.switch_glu", "gemma4_text": "experts.switch_glu", "llama4": "experts"}
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.(weight|scales|global_scale)")


def recognizes(source: Source) -> bool:
    config = (source.config or {}).get("quantization")
    if isinstance(config, dict) and {"bits", "group_size"} <= config.keys():
        return True
    return source.metadata.get("format") == "mlx" and lacks(source) is not None


def lacks(source: Source) -> str | None:
    weights = (source.tensors.get(f"{module}.weight") for module in parts.modules_with(source, ".scales"))
    return "'quantization' in config.json" if any(each and each.spec.dtype == "U32" for each in weights) else None


def read(source: Source) -> Reading:
    config = source.config or {}
    settings, architecture = config.get("quantization") or {}, architectures.find(config)
    if settings.get("mode", "affine") not in ("affine", *_SCHEMES):
        raise CheckpointError(f"{source.path} has the mode {settings['mode']!r}, which is not understood")
    modes = {module: _mode(source, module, settings.get(module)) for module in parts.modules_with(source, ".scales")}
    affine = {module: settings.get(module) for module, mode in modes.items() if mode == "affine"}
    for module, own in affine.items():
        _check_affine(source, module, own if isinstance(own, dict) else settings, len(affine) < len(modes))
    for module in parts.modules_with(source, ".global_scale"):
        parts.stored(source, f"{module}.scales", f"{module}.global_scale")

    tensors, stacks = _unstack_experts(source, _projections(config))
    modes |= {expert: modes[stack] for expert, stack in stacks.items() if stack in modes}
    unstacked, entries = replace(source, tensors=tensors), {}
    for module in modes.keys() - stacks.values():
        entries[f"{module}.weight"] = _weight(unstacked, module, modes[module])
    for expert in stacks:  # the stored tensors are shared, so no expert has them as its parts
        name = f"{expert}.weight"
        if name not in entries and tensors[name].spec.dtype == "U32":
            parts.stored(source, f"{stacks[expert]}.scales", f"{stacks[expert]}.weight")
        entries[name] = replace(entries.get(name) or plain_entry(name, tensors[name]), parts=())
    if config.get("quantize_activations"):
        for layer in layers.classify({name: TensorSpec("F32", entry.shape) for name, entry in entries.items()}, config):
            if (
                modes.get(layer.module) in _SCHEMES
                and layer.is_matrix
                and layer.role not in (Role.EMBEDDING, Role.EXPERT)
            ):
                entries[layer.name] = replace(entries[layer.name], activations=_SCHEMES[modes[layer.module]])
    markers = source.tensors.keys() - tensors.keys()
    decoded = [f"{len(affine)} modules in MLX's 8-bit affine mode were decoded to floats."] if affine else []
    is_gpt_oss = architecture.model_type == "gpt_oss"
    if is_gpt_oss:
        entries = _with_joined_experts(source, entries)
        taken = {part for entry in entries.values() for part in entry.parts}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in taken}
    if is_gpt_oss or "mlx" in architecture.dialect_names:
        layout = _foreign_layout(tensors) if is_gpt_oss else ""
        return Reading(entries, markers, caveats=partial(tuple, decoded), foreign_layout=layout)
    caveat = (
        f"Tensors keep the names and values that they have in MLX. mlx-lm was not tried with "
        f"{architecture.model_type}, so check that the new loader finds them all."
    )
    return Reading(
        entries, markers, caveats=partial(tuple, [*decoded, caveat]), foreign_layout=_foreign_layout(tensors)
    )


def _mode(source: Source, module: str, override: Any) -> str:
    """Infers a module's mode from its shapes, which override the config's default as they do in mlx-lm."""
    name, what = f"{module}.weight", f"{source.path}: {module!r}"
    weight, scales = parts.stored(source, name, f"{module}.scales").spec, source.tensors[f"{module}.scales"].spec
    if scales.dtype not in ("U8", "F8_E4M3", "F8_E8M0") or f"{module}.biases" in source.tensors:
        return "affine"
    words, rest = divmod(weight.size, scales.size or 1)
    if weight.dtype != "U32" or rest or (mode := _WORDS_PER_BLOCK.get(words)) is None:
        raise CheckpointError(
            f"{what} has a {weight.dtype} weight {weight.shape} and scales {scales.shape}, which suit none of "
            f"{', '.join(_SCHEMES)}",
            RESTORE,
        )
    has_global = f"{module}.global_scale" in source.tensors
    if has_global and mode != "nvfp4":
        raise CheckpointError(f"{what} has a global_scale, which has no meaning in {mode}", RESTORE)
    found = _settings(_SCHEMES[mode]) | {"global_scale": has_global}
    if override is False or (isinstance(override, dict) and found | override != found):
        raise CheckpointError(f"{what} is stored with {found}, but config.json has {override!r}", "restore the config")
    return mode


def _check_affine(source: Source, module: str, settings: Mapping[str, Any], is_beside_floats: bool) -> None:
    """The shapes alone do not tell 8 bits in groups of 64 from 4 bits in groups of 128, so the config must."""
    what = f"{source.path}: {module!r} is in MLX's affine mode"
    if not is_beside_floats or (settings.get("mode", "affine"), settings.get("bits")) != ("affine", 8):
        raise CheckpointError(
            f"{what}, whose integers are read only if the config gives them 8 bits and other modules are FP4 or FP8",
            "start from the original model, or from what `mlx_lm.convert --dequantize` makes of this one",
        )
    weight, scales, biases = (parts.stored(source, f"{module}.{last}", module).spec for last in _AFFINE_PARTS)
    size = settings.get("group_size", 64)
    if (
        (weight.dtype, weight.shape) != ("U32", (*scales.shape[:-1], scales.shape[-1] * size / 4))
        or scales != biases
        or scales.dtype not in ("F32", "BF16", "F16")
    ):
        raise CheckpointError(
            f"{what} with groups of {size}, but has a {weight.dtype} weight {weight.shape}, {scales.dtype} scales "
            f"{scales.shape} and {biases.dtype} biases {biases.shape}",
            RESTORE,
        )


def _decode_affine(weight: Tensor, scales: Tensor, biases: Tensor) -> Iterator[NDArray[np.float32]]:
    steps, offsets = (each.to_numpy().reshape(-1, 1) for each in (scales, biases))
    levels, width = weight.data.reshape(len(steps), -1), 4 * weight.spec.shape[-1]
    count = scales.spec.shape[-1] * max(1, _CHUNK_SIZE // width)
    for groups in (slice(start, start + count) for start in range(0, len(steps), count)):
        values = levels[groups].astype(np.float32)
        values *= steps[groups].astype(np.float32)
        values += offsets[groups].astype(np.float32)
        yield values.reshape(-1, width)


def _with_joined_experts(source: Source, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Interleaves the rows of gpt-oss's gate and up projections, which mlx-lm has split, and renames the biases."""
    for experts in parts.modules_with(source, ".gate_proj.scales"):
        names = [f"{experts}.{projection}" for projection in _PROJECTIONS]
        for name in names:
            parts.stored(source, f"{name}.scales", experts)
        gate, up, down = (entries[f"{name}.weight"] for name in names)
        if not (gate.scheme and down.scheme) or gate.factor or up.factor or gate.scheme != up.scheme:
            raise CheckpointError(
                f"{source.path}: the experts {experts!r} are affine, or their gate and up projections differ in "
                "scheme or global scale",
                "start from the original model",
            )
        biases = [plain_entry(f"{name}.bias", parts.stored(source, f"{name}.bias", name)) for name in names]
        del entries[f"{names[0]}.weight"], entries[f"{names[1]}.weight"]
        entries[f"{experts}.down_proj_bias"] = biases.pop()
        for suffix, (one, other) in ((".weight", (gate, up)), ("_bias", biases)):
            if one.shape != other.shape:
                raise CheckpointError(f"{source.path}: {one.parts[0]!r} and {other.parts[0]!r} differ in shape")
            entries[f"{experts}.gate_up_proj{suffix}"] = replace(
                one,
                shape=(one.shape[0], 2 * one.shape[1], *one.shape[2:]),
                parts=one.parts + other.parts,
                nbytes=one.nbytes + other.nbytes,
                read=partial(_read_interleaved, one, other),
            )
    return entries


def _read_interleaved(gate: Entry, up: Entry) -> Any:
    def interleave(one: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
        return np.stack([one, other], 2).reshape(len(one), -1, *one.shape[2:])

    one, other = gate.read(), up.read()
    if (scheme := gate.scheme) is None:
        return interleave(one, other)
    scales = interleave(parts.scales_data(one), parts.scales_data(other)).view(scheme.scale.numpy)
    shape = (*scales.shape[:2], gate.shape[2])
    elements = Array.from_bytes(interleave(one.elements.data, other.elements.data), scheme.element, shape)
    return Quantized(elements, scales, scheme, tensor_scale=one.tensor_scale)


def _settings(scheme: Scheme) -> dict[str, Any]:
    settings = {"group_size": scheme.block[1], "bits": scheme.element.bits, "mode": _MODES[scheme]}
    return settings | ({"global_scale": True} if scheme.tensor_scaled else {})


def _projections(config: Mapping[str, Any]) -> tuple[str, ...]:
    layout = architectures.expert_layout(config)
    return layout.projections if layout else ()


def _unstack_experts(source: Source, projections: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors with each stack replaced by per-expert views, and a map from expert to stack."""
    tensors, stacks = dict(source.tensors), {}
    for name, tensor in source.tensors.items() if projections else ():
        if (match := _STACK.fullmatch(name)) and f"{match[1]}.experts.gate_up_proj.weight" not in source.tensors:
            block, projection, part = match.groups()
            stack = name.removesuffix(f".{part}")
            shape = parts.stored(source, f"{stack}.weight", name).spec.shape
            if len(shape) != 3 or tensor.spec.shape[:1] != shape[:1]:
                raise CheckpointError(f"{source.path}: {name!r}, {tensor.spec.shape}, is not a stack of {shape[:1]}")
            del tensors[name]
            spec = TensorSpec(tensor.spec.dtype, tensor.spec.shape[1:])
            for index in range(shape[0]):
                expert = f"{block}.experts.{index}.{projections[_PROJECTIONS.index(projection)]}"
                if f"{expert}.{part}" in tensors:
                    raise CheckpointError(f"{source.path} has {expert!r} both alone and in {name!r}", "remove one")
                tensors[f"{expert}.{part}"] = Tensor(spec, tensor.file, tensor.start + index * spec.nbytes)
                stacks[expert] = stack
    return tensors, stacks


def _weight(source: Source, module: str, mode: str) -> Entry:
    if mode == "affine":
        stored = {f"{module}.{last}": source.tensors[f"{module}.{last}"] for last in _AFFINE_PARTS}
        *leading, words = stored[f"{module}.weight"].spec.shape
        nbytes = sum(tensor.spec.nbytes for tensor in stored.values())
        return decoded_entry((*leading, 4 * words), tuple(stored), nbytes, partial(_decode_affine, *stored.values()))
    names = f"{module}.weight", f"{module}.scales"
    if f"{module}.global_scale" in source.tensors:
        return parts.weight_entry(source, schemes.nvfp4, *names, f"{module}.global_scale", convention="amax")
    entry = parts.weight_entry(source, _SCHEMES[mode], *names)
    return replace(entry, scheme=schemes.nvfp4, read=partial(_as_nvfp4, entry.read)) if mode == "nvfp4" else entry


def _as_nvfp4(read: Any) -> Quantized:
    """Adds a global scale of 1. That changes no value, and gives the scheme that kernels and other dialects know."""
    value = read()
    return Quantized(value.elements, value.scales, schemes.nvfp4, tensor_scale=np.float32(1))


def _foreign_layout(tensors: Mapping[str, Tensor]) -> str:
    """Detects tensors that mlx-lm has rearranged: it stacks experts, transposes convolutions and shifts norms."""
    modules = (
        re.sub(r"\.(weight|scales|global_scale)$", "", name) for name in tensors if len(tensors[name].spec.shape) > 2
    )
    found = next((module for module in modules if not is_experts_parameter(module)), None)
    return f"mlx-lm renames or rearranges some, such as those of {found!r}" if found else ""


class Encoder(encoder.Encoder):
    SPLITS_STACKS = True

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        is_switched = self.file_layout.stack_position(weight.name) or (
            len(weight.shape) == 3 and ".switch_mlp." in weight.name
        )
        held = [*([schemes.nvfp4] if is_switched else []), *_SCHEMES.values()]
        return [each for each in held if parts.has_whole_blocks(weight, each)]

    def for_quantizing(self, scheme: Scheme) -> Scheme:
        return _NVFP4_WITHOUT_GLOBAL_SCALE if scheme == schemes.nvfp4 else scheme

    def scale_convention(self, weight: OutputWeight) -> ScaleConvention:
        return "amax"

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        held: dict[str, dict[str, Any]] = {}  # by stored module: each member's scheme and shape
        for name, kind in (
            *((each.name, (each.scheme, each.shape)) for each in model.weights),
            *((each.name, each.spec) for each in model.kept if self.file_layout.stack_position(each.name)),
        ):
            held.setdefault(self.file_layout.stored_name(name).removesuffix(".weight"), {})[name] = kind
        for module, members in held.items():
            indexes = {found[1] for name in members if (found := self.file_layout.stack_position(name))}
            if len(set(members.values())) > 1 or indexes != set(range(len(indexes))):
                raise CheckpointError(
                    f"MLX holds a block's experts in one tensor, {module!r}, but some are missing or differ in scheme "
                    "or shape",
                    "give them all one scheme, or exclude them all",
                )
        default = _SCHEMES[_MODES[model.weights[0].scheme]]
        settings = _settings(default)
        for weight in model.weights:
            if weight.scheme != default:
                settings[self.file_layout.stored_name(weight.name).removesuffix(".weight")] = _settings(weight.scheme)
        config = {key: value for key, value in self.config.items() if key != "quantize_activations"}
        config |= {key: value for key, value in _older_keys(config).items() if config.get(key) is None}
        config |= {"quantization": settings, "quantization_config": settings}
        return {manifest.CONFIG: config | ({"quantize_activations": True} if _quantizes_inputs(model) else {})}

    def records_calibration(self, model: OutputModel) -> bool:
        return super().records_calibration(model) or (model.kv_cache is None and _quantizes_inputs(model))

    def notes(self, model: OutputModel) -> Iterator[str]:
        if any(each.scheme == _NVFP4_WITHOUT_GLOBAL_SCALE for each in model.weights):
            yield (
                "NVFP4 is stored without a tensor scale, as is usual in MLX, so blocks whose values are all below 0.1 "
                "get coarse scales."
            )

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        *leading, width = weight.shape
        specs = {
            weight.name: TensorSpec("U32", (*leading, width * weight.scheme.element.bits // 32)),
            f"{weight.module}.scales": TensorSpec("U8", weight.scales_shape),
        }
        if weight.scheme.tensor_scaled:
            specs[f"{weight.module}.global_scale"] = TensorSpec("F32", weight.shape[:-2])
        return specs

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        for_each = global_scale and replace(
            global_scale, values=np.broadcast_to(global_scale.values, weight.shape[:-2])
        )
        return super().encode(weight, value, for_each)

    @property
    def file_layout(self) -> "_StackedExperts":
        return _StackedExperts(
            self.stem,
            _metadata,
            expert_projections=_projections(self.config),
            holder=_HOLDERS.get(self.architecture.model_type or "", "switch_mlp"),
        )


def _metadata(weights: Sequence[OutputWeight]) -> dict[str, str]:
    return {"format": "mlx"}


@dataclass(frozen=True, kw_only=True)
class _StackedExperts(FileLayout):
    """Writes the experts of a block, which are encoded one at a time, as slices of one tensor."""

    expert_projections: Sequence[str] | None
    holder: str  # the module that holds the stacks

    def stored_name(self, name: str) -> str:
        return found[0] if (found := self.stack_position(name)) else name

    def writer(self, path: Path, specs: Mapping[str, TensorSpec], header: Any) -> Writer:
        stored, stacks = {}, dict[str, dict[int, str]]()
        for name, spec in specs.items():
            if found := self.stack_position(name):
                (members := stacks.setdefault(found[0], {}))[found[1]] = name
                stored[found[0]] = TensorSpec(spec.dtype, (len(members), *spec.shape))
            else:
                stored[name] = spec
        writer = safetensors.Writer(path, stored, header)
        for stack, members in stacks.items():
            writer.divide(stack, [members[index] for index in range(len(members))])
        return writer

    def stack_position(self, name: str) -> tuple[str, int] | None:
        """Returns the stack that holds an expert's tensor and its index there, or None for other tensors."""
        projections = self.expert_projections
        if not (projections and (match := _EXPERT.fullmatch(name)) and match[3] in projections):
            return None
        return f"{match[1]}.{self.holder}.{_PROJECTIONS[projections.index(match[3])]}.{match[4]}", int(match[2])


def _older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that transformers 5 no longer writes. Without them, mlx-lm silently uses its defaults."""
    keys, rope = {}, config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if (kind := rope.get("rope_type", "default")) != "default":
            keys["rope_scaling"] = {"type": kind} | rope
    if config.get("model_type") in ("olmoe", "qwen2_moe", "qwen3_moe") and "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    return keys


def _quantizes_inputs(model: OutputModel) -> bool:
    """Returns whether `quantize_activations` fits: every linear layer uses its weight's scheme and has no bias."""
    kept = {layer.name for layer in model.kept}
    return any(each.activations for each in model.weights) and all(
        each.activations is None
        if each.role in (Role.EMBEDDING, Role.EXPERT, Role.STACKED_EXPERTS)
        else each.activations == each.scheme != schemes.mxfp4 and f"{each.module}.bias" not in kept
        for each in model.weights
    )
