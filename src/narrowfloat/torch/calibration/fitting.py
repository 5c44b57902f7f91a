"""Fits a layer's quantized weights, so that on the quantized model's inputs it gives the original model's outputs.

Each layer thereby mends some of the error of the layers before it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.pipeline.calibration.interface import has_static_scale
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch import packing
from narrowfloat.torch.calibration.layers import Layer, Weight, project, routes
from narrowfloat.torch.calibration.statistics import InputStatistics, non_finite
from narrowfloat.torch.transformers_internals import apply_expert_activation, expert_weight_names

FEWEST_TOKENS = 32  # With fewer, the nearest rounding is kept.
_HEADROOM = 1.5  # above the largest input that was seen, for a static scale


class Batch(NamedTuple):
    """What one batch brings to a layer.

    Attributes:
        arguments: the module's arguments in the quantized model.
        original: its input in the original model, unless that one has other tokens.
        residuals: for a layer whose output is added to the residual stream, that stream before the addition in the
            quantized model, and after it in the original.
        mask: which tokens are not padding.
    """

    arguments: tuple[Tensor, ...]
    original: Tensor | None
    residuals: tuple[Tensor, Tensor] | None
    mask: Tensor | None

    def importance(self) -> Tensor:
        """Returns a column with 1 for each token, and 0 for padding."""
        x = _rows(self.arguments[0])
        if self.mask is not None and self.mask.numel() == len(x):
            return self.mask.reshape(-1, 1).to(x.device, torch.float32)
        return x.new_ones((len(x), 1), dtype=torch.float32)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def static_scale(scheme: Scheme, amax: float) -> float:
    """Returns the multiplier under which inputs up to `amax`, and somewhat beyond, fit the scheme."""
    largest = scheme.element.max * (scheme.scale.max if scheme.tensor_scaled else 1)
    return float(torch.tensor(_HEADROOM * (amax or 1.0) / largest, dtype=torch.float32))


def _set_input_scale(layer: Layer, attribute: str, inputs: Sequence[Tensor | None]) -> None:
    if (scheme := layer.activations(attribute)) and has_static_scale(scheme):
        extremes = [torch.stack(x.aminmax()) for x in inputs if x is not None and x.numel()]
        amax = torch.cat(extremes).abs().max() if extremes else torch.zeros(())
        if not amax.isfinite():
            raise non_finite(f"the input of {layer.name}")
        layer.input_scales[attribute] = static_scale(scheme, float(amax))


def fit_linear_layers(
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    nearest: Mapping[str, Quantized],
    fishers: Mapping[str, Tensor],
    branch_factor: float | None,
) -> dict[str, Quantized]:
    """Fits layers that read the same input. Their modules must hold the original weights.

    Args:
        branch_factor: for a layer whose output is added to the residual stream, the factor that it is added by. Such a
            layer comes alone, and also mends that stream's error.
    """
    for layer in layers:
        _set_input_scale(layer, "weight", [x for batch in batches for x in (batch.arguments[0], batch.original)])
    first = layers[0]
    matrices = [layer.view(layer.weights[0], layer.module.weight.detach()) for layer in layers]
    statistics = InputStatistics(
        first.name, matrices[0].shape[1], matrices[0].device, bool(first.activations("weight"))
    )
    is_branch = branch_factor is not None and all(batch.residuals for batch in batches)
    for batch in batches:
        x, drift, importance = _rows(first.round_input("weight", batch.arguments[0])), None, batch.importance()
        if is_branch and batch.residuals:
            before, after = (_rows(each).float() for each in batch.residuals)
            drift = (after - before) / branch_factor - F.linear(x.to(matrices[0].dtype), matrices[0], first.module.bias)
            # Later blocks normalize the stream, so an error matters in proportion to the stream's size at its token.
            norms = after.norm(dim=1, keepdim=True)
            importance = (importance / norms).where(norms > 0, 0)
        elif batch.original is not None:
            drift = _rows(batch.original).float() - x
        statistics.add(x, drift, importance)
    statistics.finish()

    fitted = {}
    for layer, matrix in zip(layers, matrices, strict=True):
        name, weight, cross = layer.weights[0].name, matrix.float(), statistics.drift
        if statistics.tokens < FEWEST_TOKENS:
            fitted[name] = nearest[name]
            continue
        fisher = fishers[layer.name].to(weight.device) if layer.name in fishers else None
        fitted[name] = statistics.fit(
            weight, cross if is_branch or cross is None else cross @ weight.T, nearest[name], fisher
        )
    return fitted


class _Routed(NamedTuple):
    """One expert's tokens: their input in the quantized and in the original model, and their gates."""

    x: Tensor
    original: Tensor
    importance: Tensor


def fit_experts(layer: Layer, batches: Sequence[Batch], nearest: Mapping[str, Quantized]) -> dict[str, Quantized]:
    """Fits each expert to the tokens that are routed to it. The module holds the original weights."""
    module, (first, down) = layer.module, expert_weight_names(layer.module)
    first_stack, n_experts = getattr(module, first).detach(), len(getattr(module, down))
    all_routes = [routes(batch.arguments[1], n_experts) for batch in batches]

    def routed(expert: int) -> _Routed:
        parts = []
        for batch, places in zip(batches, (each[expert] for each in all_routes), strict=True):
            x, index, gates = batch.arguments
            tokens, original = places // index.shape[-1], x if batch.original is None else batch.original
            importance = gates.flatten()[places, None].abs().float() * batch.importance()[tokens]
            parts.append((_rows(x)[tokens], _rows(original)[tokens], importance))
        return _Routed(*map(torch.cat, zip(*parts, strict=True)))

    def hidden(expert: int, matrix: Tensor, x: Tensor) -> Tensor:
        return apply_expert_activation(module, project(module, first, expert, matrix, x))

    # Servers give all the experts of a block one input scale for each projection.
    _set_input_scale(layer, first, [x for batch in batches for x in (batch.arguments[0], batch.original)])
    if layer.activations(down):
        seen = (hidden(expert, first_stack[expert], routed(expert).original) for expert in range(n_experts))
        _set_input_scale(layer, down, [x.abs().max() for x in seen if x.numel()])

    results: dict[Weight, list[Quantized]] = {weight: [] for weight in layer.weights}

    def fit_projection(attribute: str, expert: int, tokens: _Routed) -> Tensor:
        """Fits the weights that make up the expert's matrix, and returns that matrix as the module would store it."""
        stack = getattr(module, attribute).detach()
        matrix = stack[expert].clone()
        statistics = InputStatistics(layer.name, tokens.x.shape[1], stack.device, bool(layer.activations(attribute)))
        statistics.add(tokens.x, tokens.original.float() - tokens.x, tokens.importance)
        statistics.finish()
        for weight in layer.weights:
            if weight.attribute == attribute and weight.expert in (None, expert):
                rows = matrix.T if module.is_transposed else matrix
                rows = rows if weight.half is None else rows.chunk(2)[weight.half]
                result = nearest[weight.name][expert] if weight.expert is None else nearest[weight.name]
                # An expert with too few tokens would be fitted to accidents of the sample.
                if statistics.tokens >= max(FEWEST_TOKENS, rows.shape[1] / 2) and statistics.drift is not None:
                    result = statistics.fit(rows.float(), statistics.drift @ rows.float().T, result, None)
                results[weight].append(result)
                rows.copy_(dequantize(result))
        return matrix

    for expert in range(n_experts):
        x, original, importance = routed(expert)
        x = layer.round_input(first, x)
        fitted = fit_projection(first, expert, _Routed(x, original, importance))
        x, original = layer.round_input(down, hidden(expert, fitted, x)), hidden(expert, first_stack[expert], original)
        fit_projection(down, expert, _Routed(x, original, importance))
    return {
        weight.name: _stacked(matrices, nearest[weight.name]) if weight.expert is None else matrices[0]
        for weight, matrices in results.items()
    }


def _stacked(matrices: Sequence[Quantized], nearest: Quantized) -> Quantized:
    """Stacks the experts. A scale that they share in `nearest` stays one scale."""
    stack = packing.stack(matrices)
    scales = stack.scales if stack.scales.shape == nearest.scales.shape else nearest.scales
    return Quantized(stack.elements, scales, nearest.scheme, tensor_scale=nearest.tensor_scale)
