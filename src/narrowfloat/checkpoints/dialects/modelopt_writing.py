"""Writing ModelOpt's export, and the tables that reading shares."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowfloat.architectures import Role
from narrowfloat.architectures.names import natural_order
from narrowfloat.architectures.roles import QUANTIZED_BY_DEFAULT, is_experts_parameter
from narrowfloat.arrays.array import swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, Spec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import Model, Place, Scale, Weight
from narrowfloat.checkpoints.global_scales import Factor
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats.schemes import Scheme, fp8_block, fp8_row, fp8_tensor, mxfp4, mxfp8, nvfp4

DOCUMENT = "hf_quant_config.json"


class Algorithm(NamedTuple):
    weights: Scheme
    activations: Scheme | None = None

    @property
    def is_static(self) -> bool:
        """Whether the activations need an `input_scale`."""
        return self.activations in (fp8_tensor, nvfp4)


ALGORITHMS = {
    "FP8": Algorithm(fp8_tensor, fp8_tensor),
    "W8A16_FP8": Algorithm(fp8_tensor),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm(fp8_row, fp8_row),
    "FP8_PB_WO": Algorithm(fp8_block),
    "MXFP8": Algorithm(mxfp8, mxfp8),
    "W4A16_NVFP4": Algorithm(nvfp4),
    "NVFP4": Algorithm(nvfp4, nvfp4),
    "W4A8_NVFP4_FP8": Algorithm(replace(nvfp4, block=(1, 32)), fp8_tensor),
    "W4A16_MXFP4": Algorithm(mxfp4),
    "MXFP4": Algorithm(mxfp4, mxfp4),
    "W4A8_MXFP4_FP8": Algorithm(mxfp4, fp8_tensor),
}
_WRITTEN = {
    nvfp4: "W4A16_NVFP4",
    fp8_tensor: "W8A16_FP8",
    fp8_row: "FP8_PER_CHANNEL_PER_TOKEN",
    fp8_block: "FP8_PB_WO",
    mxfp8: "MXFP8",
}
_WITH_INPUT_SCALE = {nvfp4: "NVFP4", fp8_tensor: "FP8"}
FOR_STACKS = ("FP8", "W8A16_FP8", "NVFP4", "W4A16_NVFP4")
MIXED = "MIXED_PRECISION"
CACHES = {"FP8": fp8_tensor, "NVFP4": nvfp4}
CACHE_SCALES = {".k_proj.k_scale": ".k_scale", ".v_proj.v_scale": ".v_scale"}
_TILE = 256


def turned(stack: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """With the last two axes swapped. Each tile is first copied to rows that do not collide in the cache."""
    result, scratch = np.empty(swap_last(stack.shape), np.uint8), np.empty((_TILE, _TILE + 64), np.uint8)
    *leading, height, width = stack.shape
    for index, top, left in product(np.ndindex(*leading), range(0, height, _TILE), range(0, width, _TILE)):
        tile = stack[index][top : top + _TILE, left : left + _TILE]
        copy = scratch[: len(tile), : tile.shape[1]]
        copy[...] = tile
        result[index][left : left + _TILE, top : top + _TILE] = copy.T
    return result


class Encoder(encoder.Encoder):
    """It writes what servers load, so MXFP4 becomes NVFP4."""

    ROLES = (*QUANTIZED_BY_DEFAULT, Role.STACKED_EXPERTS)
    SCALES_EACH_EXPERT = False

    def schemes(self, weight: Weight) -> Sequence[Scheme]:
        known = (nvfp4, fp8_tensor) if self._is_turned(weight) else _WRITTEN
        return [scheme for scheme in known if scheme == fp8_block or parts.has_whole_blocks(weight, scheme)]

    def place(self, scale: Scale) -> Place | None:
        for ending, canonical in CACHE_SCALES.items():
            if scale.name.endswith(canonical) and scale.spec.size == 1:
                return Place(scale.name.removesuffix(canonical) + ending, Spec("F32", ()))
        weight = scale.weight
        if not (weight and scale.spec.size == 1 and weight.scheme in (fp8_tensor, nvfp4) and _is_alike(weight)):
            return None
        return Place(f"{self._prefix(weight)}input_scale", Spec("F32", ()))

    def documents(self, model: Model) -> dict[str, dict[str, Any]]:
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
        # Loaders look for the name, and the version is that of the format.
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

    def records_calibration(self, model: Model) -> bool:
        inputs = all(
            _same_blocks(implied_activations(each), each.activations) for each in model.weights if each.activations
        )
        return inputs and any(_same_blocks(scheme, model.kv_cache) for scheme in (None, *CACHES.values()))

    def specs(self, weight: Weight) -> dict[str, Spec]:
        elements, scales, prefix = parts.elements_spec(weight), parts.scales_spec(weight), self._prefix(weight)
        if weight.scheme == fp8_tensor:
            scales = Spec("F32", weight.tensor_scale_shape)
        elif weight.scheme == fp8_row:
            scales = Spec("F32", weight.shape[:-1])
        elif weight.scheme == fp8_block:
            scales = Spec("F32", (*scales.shape[:-1], 1, scales.shape[-1], 1))
        result = {weight.name: elements, f"{prefix}weight_scale": scales}
        if self._is_turned(weight):
            result = {
                name.removesuffix(".weight"): Spec(spec.dtype, swap_last(spec.shape)) if len(spec.shape) == 3 else spec
                for name, spec in result.items()
            }
        if weight.scheme.tensor_scaled:
            result[f"{prefix}weight_scale_2"] = Spec("F32", weight.tensor_scale_shape)
        return result

    def encode(self, weight: Weight, value: Quantized, tensor_scale: Factor | None) -> Mapping[str, Data]:
        data: dict[str, Any] = dict(super().encode(weight, value, tensor_scale))
        if self._is_turned(weight):
            for name, spec in self.specs(weight).items():
                if len(spec.shape) == 3:
                    data[name] = map(turned, data[name].reshape(swap_last(spec.shape)))
        return data

    def _is_turned(self, weight: Weight) -> bool:
        return len(weight.shape) == 3 and self.architecture.is_transposed_stack(weight.module)

    def _prefix(self, weight: Weight) -> str:
        return weight.module + ("_" if self._is_turned(weight) else ".")


def _same_blocks(scheme: Scheme | None, other: Scheme | None) -> bool:
    """Whether they differ at most in the dtype of ordinary scales."""
    if scheme is None or other is None or scheme.scale.is_narrow or other.scale.is_narrow:
        return scheme == other
    return (scheme.element, scheme.block) == (other.element, other.block)


def _is_alike(weight: Weight) -> bool:
    return _same_blocks(weight.scheme, weight.activations)


def algorithm_name(weight: Weight) -> str:
    """Servers use an input scale wherever the algorithm has one, so a weight without it needs a weight-only name."""
    return (_WRITTEN | _WITH_INPUT_SCALE if weight.has_input_scale else _WRITTEN)[weight.scheme]


def implied_activations(weight: Weight) -> Scheme | None:
    """What a reader will find."""
    return ALGORITHMS[algorithm_name(weight)].activations


def _listed(model: Model) -> dict[str, str]:
    """Each module's algorithm. A block's experts are one module, if they agree."""
    blocks: dict[str, dict[str, str]] = {}
    for weight in model.weights:
        block, experts, _ = weight.module.partition(".experts.")
        blocks.setdefault(block + experts[:-1], {})[weight.module] = algorithm_name(weight)
    listed: dict[str, str] = {}
    for block, members in blocks.items():
        kinds = set(members.values())
        listed |= {block: kinds.pop()} if len(kinds) == 1 else members
    return listed


def _ignored(model: Model) -> list[str]:
    """A head that is tied to the embedding is not stored, but is a linear layer all the same."""
    names = {layer.module for layer in model.kept if layer.is_matrix}
    names |= {layer.name.rpartition(".")[0] for layer in model.kept if is_experts_parameter(layer.name)}
    if not any(weight.role is Role.HEAD for weight in model.weights):
        names.add("lm_head")
    return sorted(names, key=natural_order)


def _layer_settings(name: str) -> dict[str, Any]:
    size = ALGORITHMS[name].weights.block[1]
    return {"quant_algo": name, **({"group_size": size} if size else {})}


def _group(name: str) -> dict[str, Any]:
    """The algorithm in the words of compressed-tensors, which the flat config repeats it in."""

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
