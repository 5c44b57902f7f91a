"""`merge_lora`: adds a trained adapter to the weights, and requantizes them."""

import copy
import hashlib
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidTypeError, InvalidValueError, require
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.quantize import quantize, tensor_scale
from narrowfloat.recipes import default_scale_rule
from narrowfloat.torch.integrations.peft import internals
from narrowfloat.torch.nn.modules import Linear
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch_internals import child_modules

# The fraction of a layer's update that may be lost to clipping before its scales grow. A larger scale rounds every
# value of its block again, which costs far more than the few percent that an ordinary update loses to clipping.
_MAX_CLIPPED = 0.2
_HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass
class _MergedWeights:
    """The new weights. They wait in host memory until all are known to be good, so that a refusal changes nothing.

    Attributes:
        packed: the replacement for each packed weight that changes.
        unpacked: the new values of 16-bit parameters, by name.
        kept: the inner product of the update and the weights' actual change.
        wanted: the update's squared norm, which `kept` would equal without rounding.
    """

    packed: dict[nn.Module, PackedWeight] = field(default_factory=dict)
    unpacked: dict[str, Tensor] = field(default_factory=dict)
    kept: float = 0.0
    wanted: float = 0.0

    def measure(self, change: Tensor, update: Tensor) -> None:
        self.kept += float((change * update).sum())
        self.wanted += float(update.square().sum())


@torch.no_grad()
def merge_lora(model: nn.Module, *, rounding: str | None = None, seed: int | None = None) -> nn.Module:
    """Adds the active adapters to the weights, a layer at a time, and returns the model without PEFT.

    Every weight keeps its scheme or dtype, and the same call gives the same bytes. If anything is refused, the model is
    unchanged.

    Args:
        model: the `peft.PeftModel` that `add_lora` returned. It cannot be used afterwards.
        rounding: "stochastic" keeps the update on average, and adds noise. "nearest_even" loses any change below half a
            quantization step. The default is stochastic. A merge that keeps less than half of the update is refused by
            default, and only warned about if `rounding` is given.
        seed: the seed for stochastic rounding, from which each layer derives its own. The default is 0.
    """
    peft = require("peft", "merge_lora", extra="lora")
    if not isinstance(model, peft.PeftModel) or not isinstance(model.base_model, peft.LoraModel):
        raise InvalidTypeError(f"merge_lora: the model is a {type(model).__name__}", "pass what add_lora returned")
    seed = _choose_seed(rounding, seed)
    base = model.get_base_model()
    adapted = {name: each for name, each in base.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}
    _check_mergeable(base, adapted)

    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        weights = _MergedWeights()
        for group in _groups_by_tensor_scale(base, adapted):
            _merge_packed(group, seed, weights)
        for name, layer in adapted.items():
            is_nested = name.rpartition(".base_layer.")[0] in adapted  # PEFT merges it with its attention layer
            if not (isinstance(layer.get_base_layer(), Linear) or layer.merged or is_nested):
                _merge_unpacked(name, layer, seed, weights)
        if weights.kept < weights.wanted / 2:
            _report_loss(max(weights.kept, 0) / weights.wanted, rounding)
        return _install(model, set(adapted.values()), weights)


def _choose_seed(rounding: str | None, seed: int | None) -> int | None:
    """Returns the seed for stochastic rounding. Throughout this module, a seed of None means rounding to nearest."""
    if rounding in (None, "stochastic") and (seed is None or type(seed) is int):
        return seed or 0
    if rounding == "nearest_even" and seed is None:
        return None
    raise InvalidValueError(
        f"merge_lora: rounding is {rounding!r} and seed is {seed!r}",
        "pass 'stochastic' with an int, 'nearest_even' without a seed, or neither",
    )


def _check_mergeable(model: nn.Module, adapted: dict[str, Any]) -> None:
    if not adapted or any(layer.disable_adapters for layer in adapted.values()):
        raise InvalidValueError(
            "merge_lora: the adapter is disabled or already merged", "pass a model that is using one"
        )
    # A base layer counts as the adapter layer around it, which may have several names.
    owners: dict[object, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in model.named_modules(remove_duplicate=False):
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False)) | child_modules(module)
        if (weight := own.get("weight")) is not None:
            name = path.removesuffix(".base_layer")
            owners[weight].setdefault(model.get_submodule(name), name)
    for name, layer in adapted.items():
        if len(tied := owners[getattr(layer.get_base_layer(), "weight", None)]) > 1:
            raise InvalidValueError(
                f"merge_lora: {' and '.join(tied.values())} share a weight, which cannot take the adapter of {name} "
                "alone",
                "keep the adapter unmerged",
            )
        if not all(parameter.isfinite().all() for parameter in layer.parameters()):
            raise InvalidValueError(f"merge_lora: the adapter of {name} has NaN or infinity", "load an earlier one")


def _check_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise InvalidValueError(f"merge_lora: the sum for {name} overflows {weight.dtype}", "keep the adapter unmerged")


def _report_loss(fraction: float, rounding: str | None) -> None:
    if rounding is None:
        raise InvalidValueError(
            f"merge_lora: only {fraction:.0%} of the update would survive rounding, because it is much smaller than "
            "the weights' quantization steps",
            "keep the adapter unmerged, or pass rounding='stochastic' to merge it anyway",
        )
    remedy = ", or merge with the default stochastic rounding" * (rounding != "stochastic")
    warnings.warn(
        f"merge_lora: only {fraction:.0%} of the update survived rounding; reload the model and keep the adapter "
        f"unmerged{remedy}",
        stacklevel=4,
    )


def _install(model: Any, layers: set[Any], weights: _MergedWeights) -> nn.Module:
    """Puts the new weights in the model, and removes PEFT's layers."""
    base = model.get_base_model()
    for path, module in list(base.named_modules(remove_duplicate=False)):
        if module in layers and isinstance(module.get_base_layer(), Linear):
            base.set_submodule(path, module.get_base_layer())
    for module in list(base.modules()):
        if isinstance(old := child_modules(module).get("weight"), PackedWeight) and old in weights.packed:
            module.weight = weights.packed[old].to(old.device).train(module.training)
    internals.set_merge_check(model, None)  # only unpacked layers are left, which PEFT can merge
    merged: nn.Module = model.merge_and_unload()
    for name, values in weights.unpacked.items():  # PEFT has rounded these to nearest
        merged.get_parameter(name).copy_(values)
    return merged


def _layer_seed(seed: int | None, name: str) -> int | None:
    """Derives a seed from the layer's name, so that layers of one shape get different noise."""
    return None if seed is None else int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])


def _merge_unpacked(name: str, layer: Any, seed: int | None, weights: _MergedWeights) -> None:
    """Lets PEFT merge a float32 copy of the layer, whatever its kind, and rounds the result to the layer's dtypes."""
    wide = copy.deepcopy(layer)
    for parameter in wide.parameters():
        if parameter.dtype in _HALF_DTYPES:
            parameter.data = parameter.data.float()
    wide.merge()
    for path, old in layer.get_base_layer().named_parameters():
        exact = attrgetter(path)(wide.get_base_layer())
        if not old.is_floating_point() or torch.equal(exact, old.to(exact.dtype)):
            continue
        full_name, before, exact = f"{name}.{path}".replace(".base_layer", ""), old.cpu(), exact.cpu()
        new = exact
        if old.dtype in _HALF_DTYPES:
            new = weights.unpacked[full_name] = _round_to_half(exact, old.dtype, _layer_seed(seed, full_name))
        _check_finite(name, new)
        weights.measure(new.to(exact.dtype) - before, exact - before)


def _round_to_half(x: Tensor, dtype: torch.dtype, seed: int | None) -> Tensor:
    """Rounds a float32 tensor on the CPU to bfloat16 or float16."""
    nearest = x.to(dtype)
    if seed is None:
        return nearest
    error = x - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error).to(dtype))
    noise = torch.rand(x.shape, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(seed))
    return torch.where(noise < error / (other.float() - nearest), other, nearest)


def _groups_by_tensor_scale(model: nn.Module, adapted: dict[str, Any]) -> list[dict[str, Any]]:
    """Groups each adapted packed layer with the siblings that have an equal tensor scale, which must stay equal."""
    groups: dict[object, dict[str, Any]] = defaultdict(dict)
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            name, t = path.removesuffix(".base_layer"), module.weight.value.tensor_scale
            groups[name if t is None else (name.rpartition(".")[0], float(t))][name] = adapted.get(name, module)
    return [group for group in groups.values() if group.keys() & adapted.keys()]


def _merge_packed(group: dict[str, Any], seed: int | None, weights: _MergedWeights) -> None:
    growth = max(_tensor_scale_growth(name, layer, seed) for name, layer in group.items())
    for name, layer in group.items():
        old, update = layer.weight.value, _update(layer)
        if growth > 1 or update.any():
            new = _requantize_sum(old, update, growth, _layer_seed(seed, name))
            weights.measure(dequantize(new) - dequantize(old), update)
            weights.packed[layer.weight] = PackedWeight(new, layer.weight.dtype).cpu()


def _update(layer: Any) -> Tensor:
    """Returns what the layer's active adapters add to its weight [out, in], in float32."""
    total = torch.zeros(layer.weight.shape, dtype=torch.float32, device=layer.weight.device)
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            total.addmm_(
                layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float(), alpha=layer.scaling[name]
            )
    return total


def _tensor_scale_growth(name: str, layer: Any, seed: int | None) -> float:
    """Returns the power of two by which the layer's tensor scale must grow.

    The largest sums may be clipped by half a step, unless stochastic rounding would lose much of the update that way.
    """
    old, update = layer.weight.value, _update(layer)
    if not update.any():
        return 1
    x = dequantize(old) + update
    _check_finite(name, x)
    if old.tensor_scale is None or (needed := float(tensor_scale([x], old.scheme) / old.tensor_scale)) <= 1:
        return 1
    if seed is None or not _clips_too_much(old, _scales(old), old.tensor_scale, x, update):
        needed /= 1 + old.scheme.element.eps / 4
    return 2.0 ** max(0, math.ceil(math.log2(needed)))


def _requantize_sum(old: Quantized, update: Tensor, growth: float, seed: int | None) -> Quantized:
    """Quantizes `old + update`. A block keeps its scale unless a new one, which rounds it all again, fits better."""
    scheme, axis, x = old.scheme, old.axis, dequantize(old) + update
    t = None if old.tensor_scale is None else old.tensor_scale * growth

    def with_scales(values: Tensor, scales: Tensor, **options: Any) -> Quantized:
        stored = cast(scales, scheme.scale) if scheme.scale.is_narrow else scales.to(getattr(torch, scheme.scale.name))
        return quantize(values, scheme, axis=axis, scales=stored, tensor_scale=t, **options)

    def errors(q: Quantized) -> Tensor:
        return _blocks(old, (dequantize(q) - x).square_()).sum((1, 3))

    same = with_scales(x, _scales(old) / growth)
    fresh = quantize(x, scheme, axis=axis, scale_rule=default_scale_rule("merge_lora", scheme), tensor_scale=t)
    keeps = errors(same) <= errors(fresh)
    if scheme.signed_scales:
        keeps = keeps.repeat_interleave(2, axis)
    scales = torch.where(keeps, _scales(same), _scales(fresh))
    if seed is None:
        return with_scales(x, scales)
    if _clips_too_much(old, scales, t, x, update):
        scales = scales.maximum(_unclipped_scales(old, t, x))
    new = with_scales(x, scales, rounding="stochastic", seed=seed)
    # Dividing by a scale is inexact, so stochastic rounding would now and then move a value that has no update.
    return new if update.all() else with_scales(torch.where(update == 0, x, dequantize(new)), scales)


def _clips_too_much(like: Quantized, scales: Tensor, t: Tensor | None, x: Tensor, update: Tensor) -> bool:
    """Returns whether clipping the sum `x` to the range of these scales would lose too much of the update."""
    limits = scales * (like.scheme.element.max * (1 if t is None else t))
    if like.scheme.signed_scales:
        upper, lower = limits.unflatten(like.axis, (-1, 2)).unbind(like.axis)
    else:
        upper = lower = limits
    blocks = _blocks(like, x)
    clipped = blocks - blocks.clamp(-lower[:, None, :, None], upper[:, None, :, None])
    return bool((clipped * _blocks(like, update)).sum() > _MAX_CLIPPED * update.square().sum())


def _unclipped_scales(like: Quantized, t: Tensor | None, x: Tensor) -> Tensor:
    """Returns the smallest scales under which no element of `x` is clipped."""
    scheme, blocks = like.scheme, _blocks(like, x)
    if scheme.signed_scales:
        sides = blocks.amax((1, 3)), -blocks.amin((1, 3))
        largest = torch.stack(sides, like.axis).flatten(like.axis - 1, like.axis).clamp(min=0)
    else:
        largest = blocks.abs().amax((1, 3))
    needed = largest / (scheme.element.max * (1 if t is None else t))
    if scheme.scale.is_narrow:
        smallest = scheme.scale.smallest_subnormal
        return dequantize(cast(needed.clamp(min=smallest), scheme.scale, rounding="up"))
    nearest = needed.to(getattr(torch, scheme.scale.name)).float()
    return torch.where(nearest < needed, nearest * (1 + scheme.scale.eps), nearest)


def _scales(q: Quantized) -> Tensor:
    return dequantize(q.scales) if q.scheme.scale.is_narrow else q.scales.float()


def _blocks(like: Quantized, x: Tensor) -> Tensor:
    """Pads the matrix `x` with zeros, and returns it as [block row, row in block, block column, column in block]."""
    sides = like.scheme.block_shape(2, like.axis)
    height, width = (side or length for side, length in zip(sides, x.shape, strict=True))
    padded = nn.functional.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.reshape(-1, height, padded.shape[1] // width, width)
