"""Writes the comfyui dialect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowfloat.architectures import Role
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.comfyui import detection, layout
from narrowfloat.checkpoints.dialects.comfyui.layout import padded, tiled_shape
from narrowfloat.checkpoints.dialects.comfyui.spec import CONFIG_KEY, METADATA_KEY, SCHEMES, WEIGHT_ONLY, Settings
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY as NARROWFLOAT_KEY
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Scheme

_FORMATS = {scheme: name for name, scheme in SCHEMES.items()}


class Encoder(encoder.Encoder):
    """Marks each layer with a tensor, as ComfyUI does. Unlike names in the header, those survive a change of prefix."""

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        if 0 in weight.shape or len(weight.shape) != (3 if weight.role is Role.STACKED_EXPERTS else 2):
            return ()
        held = (each for each in _FORMATS if weight.role is not Role.EMBEDDING or each.block[1] is None)
        return [each for each in held if not self.why_kept(replace(weight, scheme=each))]

    def why_kept(self, weight: OutputWeight) -> str | None:
        if weight.scheme not in _FORMATS:
            return None
        is_misread = detection.is_misread(weight.module, weight.shape, _elements_spec(weight).shape)
        return "ComfyUI takes the model's sizes from its shape" if is_misread else None

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        weight = scale.weight
        if weight is None or len(weight.shape) > 2 or weight.scheme == schemes.mxfp8 or scale.spec.size != 1:
            return None
        return (
            StoredScale(scale.name, TensorSpec("F32", ()))
            if quantizes_input(weight) or not weight.activations
            else None
        )

    def records_calibration(self, model: OutputModel) -> bool:
        return model.kv_cache is None and all(quantizes_input(each) for each in model.weights if each.activations)

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        name, scheme = weight.name, weight.scheme
        specs = {name: _elements_spec(weight)}
        if scheme.block[1] is None:
            specs[f"{name}_scale"] = TensorSpec("F32", weight.tensor_scale_shape)
        else:
            specs[f"{name}_scale"] = TensorSpec(parts.scales_spec(weight).dtype, tiled_shape(scheme, weight.shape))
        if scheme.tensor_scaled:
            specs[f"{name}_scale_2"] = TensorSpec("F32", weight.tensor_scale_shape)
        return specs | {f"{weight.module}.comfy_quant": TensorSpec("U8", (len(_marker(weight)),))}

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        data = layout.write(value) if weight.scheme.block[1] else (value.elements.data, value.scales)
        marker = np.frombuffer(_marker(weight), np.uint8)
        return dict(
            zip(self.specs(weight), [*data, *([global_scale.values] if global_scale else []), marker], strict=True)
        )

    @property
    def file_layout(self) -> FileLayout:
        # The file never gets diffusers' name, because diffusers would load the elements without their scales.
        return FileLayout("model", self._metadata, can_shard=False)

    def _metadata(self, weights: Sequence[OutputWeight]) -> dict[str, str]:
        """Keeps the source's metadata, because some models have their config there."""
        path = self.source_file
        found = safetensors.read(path).metadata if path and path.suffix.lower() == ".safetensors" else {}
        kept = {key: text for key, text in found.items() if key not in (METADATA_KEY, NARROWFLOAT_KEY)}
        has_config = self.architecture.is_diffusion and self.config
        return kept | {"format": "pt"} | ({CONFIG_KEY: json.dumps(self.config)} if has_config else {})


def quantizes_input(weight: OutputWeight) -> bool:
    """Returns whether ComfyUI can quantize the input as requested. It can only use the weight's own format."""
    requested, scheme = weight.activations, weight.scheme
    if requested is None or weight.role is Role.EMBEDDING:
        return False
    return (requested if requested.scale.is_narrow else replace(requested, scale=dtypes.float32)) == scheme


def _elements_spec(weight: OutputWeight) -> TensorSpec:
    return parts.elements_spec(replace(weight, shape=padded(weight.scheme, weight.shape)))


def _marker(weight: OutputWeight) -> bytes:
    settings: Settings = {"format": _FORMATS[weight.scheme]}
    if not quantizes_input(weight):
        settings[WEIGHT_ONLY] = True
    if len(weight.shape) == 3:
        settings["num_experts"] = weight.shape[0]
    if weight.scheme.block[1]:
        settings["orig_shape"] = weight.shape  # which ComfyUI ignores
    return json.dumps(settings).encode()
