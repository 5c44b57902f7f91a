"""The weights to calibrate, grouped by the modules that multiply by them."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowfloat.architectures.roles import Role, sums_over_rows
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.schemes import Scheme
from narrowfloat.torch.nn.activations import round_activations
from narrowfloat.torch.nn.modules import is_conv1d, is_plain_linear
from narrowfloat.torch.transformers_internals import apply_expert_activation, expert_weight_names, is_routed_experts

SEPARATE_EXPERT = re.compile(r"experts?[._]\d+")
"""Matches in the name of a layer that belongs to one expert, where each expert is a module of its own."""


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of the output, and its place in the model.

    Attributes:
        parameter: the name of the model's parameter that holds it.
        nearest: rounds it to nearest, as [..., out, in].
        activations: the scheme of its layer's input.
        expert: its index, if it is one matrix of a stacked parameter.
        half: 0 or 1, if it is the gate or the up projection in that matrix.
    """

    name: str
    parameter: str
    nearest: Callable[[], Quantized]
    activations: Scheme | None = None
    expert: int | None = None
    half: int | None = None

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def attribute(self) -> str:
        return self.parameter.rpartition(".")[2]


@dataclass(eq=False)
class Layer:
    """A module with weights to calibrate.

    Attributes:
        input_scales: the static scale of the input to each of its parameters that needs one, once it is calibrated.
    """

    name: str
    module: nn.Module
    weights: list[Weight] = field(default_factory=list)
    input_scales: dict[str, float] = field(default_factory=dict)

    @property
    def is_experts(self) -> bool:
        return is_routed_experts(self.module)

    def parameter(self, weight: Weight) -> nn.Parameter:
        return getattr(self.module, weight.attribute)

    def view(self, weight: Weight, values: Tensor) -> Tensor:
        """Returns the part of a parameter's `values` that is `weight`, as [..., out, in]."""
        is_bare_stack = values.ndim == 3 and weight.attribute != "weight"  # such as Llama 4's
        role = Role.CONV1D if is_conv1d(self.module) else Role.LINEAR
        if sums_over_rows(weight.parameter, role) or getattr(self.module, "is_transposed", is_bare_stack):
            values = values.mT
        values = values if weight.expert is None else values[weight.expert]
        return values if weight.half is None else values.chunk(2)[weight.half]

    def activations(self, attribute: str) -> Scheme | None:
        return next((weight.activations for weight in self.weights if weight.attribute == attribute), None)

    def round_input(self, attribute: str, x: Tensor) -> Tensor:
        """Returns `x` as the quantized model multiplies it by the parameter `attribute`."""
        scheme = self.activations(attribute)
        return x if scheme is None else round_activations(x, scheme, self.input_scales.get(attribute))


def group_by_module(model: nn.Module, weights: Sequence[Weight]) -> list[Layer]:
    layers: dict[nn.Module, Layer] = {}
    for weight in weights:
        module = model.get_submodule(weight.module)
        layers.setdefault(module, Layer(weight.module, module)).weights.append(weight)
    return list(layers.values())


def is_calibratable(module: nn.Module) -> bool:
    """Returns whether we know how the module multiplies its input by its weights."""
    return is_plain_linear(module) or is_conv1d(module) or is_routed_experts(module)


def call_arguments(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns a call's arguments in the order of the module's signature."""
    return inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:] if kwargs else tuple(args)


def project(module: nn.Module, attribute: str, expert: int, matrix: Tensor, x: Tensor) -> Tensor:
    """Applies one expert's `matrix`, as the module stores it, and that expert's bias."""
    bias = getattr(module, f"{attribute}_bias", None)
    return F.linear(x, matrix.T if module.is_transposed else matrix, None if bias is None else bias[expert])


def routes(index: Tensor, n_experts: int) -> list[Tensor]:
    """Returns for each expert the places in the flattened `index` [tokens, k] that name it."""
    experts, places = index.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(n_experts + 1, device=index.device)).tolist()
    return [places[bounds[expert] : bounds[expert + 1]] for expert in range(n_experts)]


def run_experts(
    module: nn.Module,
    x: Tensor,
    index: Tensor,
    gates: Tensor,
    prepare: Callable[[str, Tensor], Tensor] = lambda attribute, x: x,
) -> Tensor:
    """Computes what transformers' experts do, in a fixed order. `prepare` may change the input of each projection."""
    first, down = expert_weight_names(module)
    matrices = zip(getattr(module, first).unbind(), getattr(module, down).unbind(), strict=True)
    rows, total = prepare(first, x.flatten(0, -2)), torch.zeros_like(x.flatten(0, -2), dtype=torch.float32)
    for expert, (places, (up, back)) in enumerate(
        zip(routes(index, len(getattr(module, down))), matrices, strict=True)
    ):
        if len(places):
            tokens = places // index.shape[-1]
            hidden = apply_expert_activation(module, project(module, first, expert, up, rows[tokens]))
            output = project(module, down, expert, back, prepare(down, hidden))
            total.index_add_(0, tokens, output.float() * gates.flatten()[places, None])
    return total.to(x.dtype).reshape(x.shape)
