"""Writes the quark dialect."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.dialects.quark.spec import ELEMENTS, LayerSettings, TensorSettings, renamed, with_scale
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Scheme, fp8_row, fp8_tensor, mxfp4, nvfp4

_ELEMENT_NAMES = {dtype: name for name, dtype in ELEMENTS.items()}
_WRITTEN = (mxfp4, nvfp4, fp8_tensor, fp8_row, schemes.mxfp6, schemes.mxfp6_e3m2)  # its loader has no MXFP8


class Encoder(encoder.Encoder):
    SPLITS_STACKS = True

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        fitting = [scheme for scheme in _WRITTEN if parts.has_whole_blocks(weight, scheme)]
        if len(weight.shape) > 2 and not self._is_split(weight.module):
            fitting.remove(fp8_row)  # its channels would be the experts
        return list(dict.fromkeys(with_scale(s, dtype) for dtype in parts.ORDINARY_SCALES for s in fitting))

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        spec = TensorSpec(scale.spec.dtype if scale.convention == "multiplier" else "F32", ())
        module, _, last = scale.name.rpartition(".")
        if scale.spec.size != 1:
            return None
        if last != "input_scale":
            fits = scale.has_projection and _preset(scale.kv_cache) == fp8_tensor
            return StoredScale(f"{module}.{last[0]}_proj.output_scale", spec) if fits else None
        if not scale.weight or self._is_split(module):
            return None
        inputs = _inputs(replace(scale.weight, has_input_scale=True))
        return StoredScale(self._name(f"{module}.input{inputs.suffix}"), spec) if inputs and inputs.suffix else None

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        settings: dict[str, LayerSettings] = {}
        for weight in model.weights:
            found = LayerSettings(TensorSettings(with_scale(weight.scheme, dtypes.float32), "_scale"), _inputs(weight))
            settings |= dict.fromkeys(self._modules(weight.module, weight.shape), found)
        default = Counter(settings.values()).most_common(1)[0][0]
        cached = [f"{s.name[:-6]}_proj" for s in model.scales if s.name.endswith((".k_scale", ".v_scale"))]
        for module in cached:
            settings[module] = settings.get(module, LayerSettings(None))._replace(
                outputs=TensorSettings(fp8_tensor, "_scale")
            )
        excluded = [self._name(each.module) for each in model.kept if each.is_matrix and each.role != Role.EMBEDDING]
        excluded += [f"{layer.name.rpartition('.')[0]}.*" for layer in model.kept if is_experts_parameter(layer.name)]
        config = {
            "quant_method": "quark",
            "quant_mode": "eager_mode",
            "global_quant_config": _describe(default),
            "layer_quant_config": {module: _describe(each) for module, each in settings.items() if each != default},
            "layer_type_quant_config": {},
            "kv_cache_quant_config": {module: _describe(settings[module]) for module in cached},
            "exclude": list(dict.fromkeys([*excluded, *(head for head in ["lm_head"] if head not in settings)])),
            "algo_config": None,
            "export": {
                "kv_cache_group": ["*k_proj", "*v_proj"] if cached else [],
                "weight_format": "real_quantized",
                "pack_method": "reorder",
            },
        }
        return {manifest.CONFIG: {**self.config, "quantization_config": config}}

    def records_calibration(self, model: OutputModel) -> bool:
        has_cache = any(not scale.name.endswith(".input_scale") for scale in model.scales)
        return (model.kv_cache is None or has_cache) and all(_inputs(w) or not w.activations for w in model.weights)

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        if self._is_split(weight.module):
            each = replace(weight, shape=weight.shape[1:], per_matrix=False)
            members = (replace(each, name=f"{module}.weight") for module in self._modules(weight.module, weight.shape))
            return {name: spec for member in members for name, spec in self.specs(member).items()}
        scales = parts.scales_spec(weight)
        if weight.scheme.block == (1, None):
            scales = TensorSpec(scales.dtype, weight.shape[:-1])
        name = self._name(weight.name)
        result = {name: parts.elements_spec(weight), f"{name}_scale": scales}
        if weight.scheme.tensor_scaled:
            result[f"{name}_scale_2"] = TensorSpec("F32", weight.tensor_scale_shape)
        return result

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        if not self._is_split(weight.module):
            return super().encode(weight, value, global_scale)
        count, scales = weight.shape[0], parts.scales_data(value)
        stacks = [value.elements.data, np.broadcast_to(scales, (count, *scales.shape[1:]))]
        stacks += [np.broadcast_to(global_scale.values, (count,))] if global_scale else []
        return dict(zip(self.specs(weight), (stack[i] for i in range(count) for stack in stacks), strict=True))

    def kept_specs(self, layer: Layer) -> dict[str, TensorSpec]:
        if not (layer.name.endswith("_bias") and self._is_split(module := layer.name.removesuffix("_bias"))):
            return {self._name(layer.name): layer.spec}
        spec = TensorSpec(layer.spec.dtype, layer.spec.shape[1:])
        return {f"{each}.bias": spec for each in self._modules(module, layer.spec.shape)}

    def encode_kept(self, layer: Layer, values: Data) -> Mapping[str, Data]:
        specs = self.kept_specs(layer)
        if (name := self._name(layer.name)) in specs:
            return {name: values}
        whole = values if isinstance(values, np.ndarray) else np.concatenate([slab.ravel() for slab in values])
        return dict(zip(specs, whole.reshape(layer.spec.shape), strict=True))

    def _is_split(self, module: str) -> bool:
        """Returns whether the module is a stack of experts that Quark stores as one module per expert."""
        return self.architecture.model_type == "gpt_oss" and is_experts_parameter(module)

    def _modules(self, module: str, shape: tuple[int, ...]) -> list[str]:
        if not self._is_split(module):
            return [self._name(module)]
        experts, _, last = module.rpartition(".")
        return [f"{experts}.{number}.{last}" for number in range(shape[0])]

    def _name(self, name: str) -> str:
        return name if self.is_for_vllm else renamed(name, self.architecture.dialect_names.get("quark", {}))


def _preset(scheme: Scheme | None) -> Scheme | None:
    return scheme and with_scale(scheme, dtypes.float32)


def _inputs(weight: OutputWeight) -> TensorSettings | None:
    """Returns the settings for the module's input, or None if it is unquantized or Quark cannot express them."""
    scheme = _preset(weight.activations)
    if scheme == nvfp4:
        return TensorSettings(nvfp4, "_scale_2") if weight.has_input_scale else None
    if scheme is None or scheme not in _WRITTEN:
        return None
    return TensorSettings(scheme, "_scale" if scheme == fp8_tensor and weight.has_input_scale else None)


def _describe(settings: LayerSettings) -> dict[str, Any]:
    weight, inputs, outputs = (spec and _stages(spec, not number) for number, spec in enumerate(settings))
    return {"weight": weight, "input_tensors": inputs, "output_tensors": outputs, "bias": None, "target_device": None}


def _stages(spec: TensorSettings, is_weight: bool) -> Any:
    scheme = spec.scheme
    stage: dict[str, Any] = {"dtype": _ELEMENT_NAMES[scheme.element], "is_dynamic": spec.suffix is None}
    stage |= {"qscheme": "per_tensor", "observer_cls": "PerTensorMinMaxObserver", "ch_axis": None, "group_size": None}
    stage |= {"symmetric": True, "round_method": "half_even", "scale_type": "float", "is_scale_quant": False}
    stage |= {"scale_format": None, "scale_calculation_mode": None}
    if scheme.block == (None, None):
        return stage
    if scheme.block == (1, None):
        axis = 0 if is_weight else 1  # of (batch, token, feature)
        return stage | {"qscheme": "per_channel", "observer_cls": "PerChannelMinMaxObserver", "ch_axis": axis}
    groups = stage | {"qscheme": "per_group", "observer_cls": "PerBlockMXObserver", "ch_axis": -1}
    groups |= {"group_size": scheme.block[1], "symmetric": None}
    if not scheme.tensor_scaled:
        return groups | {"scale_format": "e8m0", "scale_calculation_mode": "even"}
    return [
        groups | {"is_dynamic": not is_weight, "scale_format": "float32", "scale_type": "float32"},
        stage | {"dtype": "fp8_e4m3", "scale_type": "float32", "is_scale_quant": True},
    ]
