"""Writes the modelopt dialect."""

from collections.abc import Mapping, Sequence
from typing import Any

from narrowfloat.architectures import Role
from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.names import natural_order
from narrowfloat.arrays.array import swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.dialects.modelopt.spec import (
    ALGORITHMS,
    CACHE_SCALES,
    CACHES,
    DOCUMENT,
    MIXED,
)
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats.schemes import Scheme, fp8_block, fp8_row, fp8_tensor, mxfp8, nvfp4

_WRITTEN = {
    nvfp4: "W4A16_NVFP4",
    fp8_tensor: "W8A16_FP8",
    fp8_row: "FP8_PER_CHANNEL_PER_TOKEN",
    fp8_block: "FP8_PB_WO",
    mxfp8: "MXFP8",
}
_WITH_INPUT_SCALE = {nvfp4: "NVFP4", fp8_tensor: "FP8"}


class Encoder(encoder.Encoder):
    """Writes only the algorithms that inference servers load, so MXFP4 is converted to NVFP4."""

    SCALES_EACH_EXPERT = False

    def splits(self, weight: OutputWeight) -> bool:
        return not self._is_transposed(weight)

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        known = (nvfp4, fp8_tensor) if self._is_transposed(weight) else _WRITTEN
        return [scheme for scheme in known if scheme == fp8_block or parts.has_whole_blocks(weight, scheme)]

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        for ending, canonical in CACHE_SCALES.items():
            if scale.name.endswith(canonical) and scale.spec.size == 1:
                return StoredScale(scale.name.removesuffix(canonical) + ending, TensorSpec("F32", ()))
        weight = scale.weight
        if not (
            weight and scale.spec.size == 1 and weight.scheme in (fp8_tensor, nvfp4) and _inputs_match_weight(weight)
        ):
            return None
        return StoredScale(f"{self._prefix(weight)}input_scale", TensorSpec("F32", ()))

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        listed = _listed(model)
        kinds = list(dict.fromkeys(listed.values()))
        ignored = _ignored(model)
        cache = next((name for name, scheme in CACHES.items() if _same_blocks(scheme, model.kv_cache)), None)
        settings = _layer_settings(kinds[0])
        groups = [{**_group(kinds[0]), "targets": ["Linear"]}]
        if len(kinds) > 1:
            each = {module: _layer_settings(kind) for module, kind in listed.items()}
            settings = {"quant_algo": MIXED, "quantized_layers": each}
            groups = [{**_group(kind), "targets": [m for m in listed if listed[m] == kind]} for kind in kinds]
        # Loaders check the producer's name. The version is the ModelOpt release whose format we write.
        producer = {"name": "modelopt", "version": "0.49.0", "written_by": "narrowfloat"}
        flat = {"quant_method": "modelopt", "producer": producer, **settings, "ignore": ignored}
        flat["config_groups"] = {f"group_{number}": group for number, group in enumerate(groups)}
        if cache:
            flat["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"} if cache == "FP8" else cache
        own = {**settings, "kv_cache_quant_algo": cache, "exclude_modules": ignored}
        return {
            manifest.CONFIG: {**self.config, "quantization_config": flat},
            DOCUMENT: {"producer": producer, "quantization": own},
        }

    def records_calibration(self, model: OutputModel) -> bool:
        inputs = all(
            _same_blocks(implied_activations(each), each.activations) for each in model.weights if each.activations
        )
        return inputs and any(_same_blocks(scheme, model.kv_cache) for scheme in (None, *CACHES.values()))

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        elements, scales, prefix = parts.elements_spec(weight), parts.scales_spec(weight), self._prefix(weight)
        if weight.scheme == fp8_tensor:
            scales = TensorSpec("F32", weight.tensor_scale_shape)
        elif weight.scheme == fp8_row:
            scales = TensorSpec("F32", weight.shape[:-1])
        elif weight.scheme == fp8_block:
            scales = TensorSpec("F32", (*scales.shape[:-1], 1, scales.shape[-1], 1))
        result = {weight.name: elements, f"{prefix}weight_scale": scales}
        if self._is_transposed(weight):
            result = {
                name.removesuffix(".weight"): TensorSpec(spec.dtype, swap_last(spec.shape))
                if len(spec.shape) == 3
                else spec
                for name, spec in result.items()
            }
        if weight.scheme.tensor_scaled:
            result[f"{prefix}weight_scale_2"] = TensorSpec("F32", weight.tensor_scale_shape)
        return result

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        data: dict[str, Any] = dict(super().encode(weight, value, global_scale))
        if self._is_transposed(weight):
            for name, spec in self.specs(weight).items():
                if len(spec.shape) == 3:
                    data[name] = map(parts.transpose_bytes, data[name].reshape(swap_last(spec.shape)))
        return data

    def _is_transposed(self, weight: OutputWeight) -> bool:
        if self.is_for_vllm and self.config.get("model_type") == "llama4_text":
            return False  # vLLM finds the stacks' scales only in a Llama 4 that also takes images
        return len(weight.shape) == 3 and self.architecture.is_transposed_stack(weight.module)

    def _prefix(self, weight: OutputWeight) -> str:
        return weight.module + ("_" if self._is_transposed(weight) else ".")


def _same_blocks(scheme: Scheme | None, other: Scheme | None) -> bool:
    """Returns whether two schemes differ at most in the dtype of their 16- or 32-bit scales."""
    if scheme is None or other is None or scheme.scale.is_narrow or other.scale.is_narrow:
        return scheme == other
    return (scheme.element, scheme.block) == (other.element, other.block)


def _inputs_match_weight(weight: OutputWeight) -> bool:
    return _same_blocks(weight.scheme, weight.activations)


def algorithm_name(weight: OutputWeight) -> str:
    """Returns the `quant_algo`. A weight without an input scale needs a weight-only one, or servers expect it."""
    return (_WRITTEN | _WITH_INPUT_SCALE if weight.has_input_scale else _WRITTEN)[weight.scheme]


def implied_activations(weight: OutputWeight) -> Scheme | None:
    """Returns the activation scheme that a reader will infer from the weight's algorithm."""
    return ALGORITHMS[algorithm_name(weight)].activations


def _listed(model: OutputModel) -> dict[str, str]:
    """Returns each module's algorithm. A block's experts are listed as one module if they all share one."""
    blocks: dict[str, dict[str, str]] = {}
    for weight in model.weights:
        block, experts, _ = weight.module.partition(".experts.")
        blocks.setdefault(block + experts[:-1], {})[weight.module] = algorithm_name(weight)
    listed: dict[str, str] = {}
    for block, members in blocks.items():
        kinds = set(members.values())
        listed |= {block: kinds.pop()} if len(kinds) == 1 else members
    return listed


def _ignored(model: OutputModel) -> list[str]:
    """Returns the unquantized modules, including a tied head, which is not in the checkpoint."""
    names = {layer.module for layer in model.kept if layer.is_matrix}
    stacks = (find_stack(layer.name) for layer in model.kept if layer.role is Role.STACKED_EXPERTS)
    names |= {f"{stack.block}.experts" for stack in stacks if stack}
    if not any(weight.role is Role.HEAD for weight in model.weights):
        names.add("lm_head")
    return sorted(names, key=natural_order)


def _layer_settings(name: str) -> dict[str, Any]:
    size = ALGORITHMS[name].weights.block[1]
    return {"quant_algo": name, **({"group_size": size} if size else {})}


def _group(name: str) -> dict[str, Any]:
    """Returns the algorithm as a compressed-tensors config group, which config.json also holds."""

    def arguments(scheme: Scheme, dynamic: bool) -> dict[str, Any]:
        details: dict[Scheme, dict[str, Any]] = {
            fp8_row: {"strategy": "token" if dynamic else "channel"},
            fp8_block: {"strategy": "block", "block_structure": [128, 128]},
            mxfp8: {"strategy": "group", "group_size": 32},
            nvfp4: {"group_size": 16},
        }
        return {"dynamic": dynamic, "num_bits": scheme.element.bits, "type": "float", **details.get(scheme, {})}

    algorithm = ALGORITHMS[name]
    group = {"weights": arguments(algorithm.weights, False)}
    if algorithm.activations:
        group["input_activations"] = arguments(algorithm.activations, not algorithm.is_static)
    return group
