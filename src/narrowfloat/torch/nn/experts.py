"""`GroupedLinear` and `Experts`: a mixture of experts, with each projection's weights stacked and packed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.ops.eager.indexed import indexed_linear
from narrowfloat.ops.gemm import grouped_linear
from narrowfloat.torch.nn.modules import as_bias
from narrowfloat.torch.nn.packed_weight import PackedWeight, as_weight, under_autocast
from narrowfloat.torch_internals import child_modules, global_forward_hooks, has_hooks, is_exporting

_INPUT_PROJECTIONS = (("gate_up_proj",), ("gate_proj", "up_proj"), ("up_proj",))


class GroupedLinear(nn.Module):
    """One linear layer for each expert, run as a grouped GEMM with `nf.grouped_linear`.

    Args:
        weight: the quantized weights [experts, out, in].
        bias: the biases [experts, out].
        dtype: what `weight.dtype` reports. The default is the bias's.
    """

    def __init__(
        self, weight: Quantized | PackedWeight, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.weight = as_weight(weight, 3, "GroupedLinear", dtype or getattr(bias, "dtype", None))
        self.register_parameter("bias", as_bias("GroupedLinear", bias, self.weight))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Applies expert `e` to the rows `x[offsets[e] : offsets[e + 1]]`."""
        x, bias = under_autocast(x, self.bias)
        return grouped_linear(x, self.weight.value, offsets, bias)


class Experts(nn.Module):
    """Sends each token through its experts and sums the weighted results, as transformers' experts modules do.

    No shape depends on the routing and nothing synchronizes, so `torch.compile` and CUDA graphs can capture it.

    Args:
        projections: `down_proj` and the input projections. Those are `gate_up_proj`, or `gate_proj` and `up_proj`, or
            `up_proj` alone.
        activation: maps the concatenated outputs of the input projections to the input of `down_proj`.
    """

    def __init__(self, projections: Mapping[str, GroupedLinear], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        inputs = next((names for names in _INPUT_PROJECTIONS if {*names, "down_proj"} == set(projections)), None)
        if inputs is None or len({each.weight.shape[0] for each in projections.values()}) != 1:
            raise InvalidValueError(
                f"Experts: the projections are {list(projections)}",
                "pass down_proj with gate_up_proj, with gate_proj and up_proj, or with up_proj, for the same experts",
            )
        for name in (*inputs, "down_proj"):
            self.add_module(name, projections[name])
        self.input_projections, self.activation = inputs, activation
        self.num_experts = projections["down_proj"].weight.shape[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns the experts' combined output [tokens, hidden].

        Args:
            hidden_states: the input [tokens, hidden].
            top_k_index: each token's experts [tokens, k]. An index that is out of range contributes nothing.
            top_k_weights: the router's weights [tokens, k].
        """
        if (y := self._unsorted(hidden_states, top_k_index, top_k_weights)) is not None:
            return y.sum(-2).to(hidden_states.dtype)
        order, places, offsets = _sort(top_k_index.reshape(-1), self.num_experts)
        x = hidden_states[order // top_k_index.shape[-1]]
        y = self._sorted(x, offsets)
        y = y[places].reshape(*top_k_index.shape, y.shape[-1])
        # An unused slot is masked and not multiplied by zero, because its weight or gradient may not be finite.
        weights = top_k_weights.where((top_k_index >= 0) & (top_k_index < self.num_experts), 0)
        return (y * weights[..., None]).sum(-2).to(hidden_states.dtype)

    def _sorted(self, x: Tensor, offsets: Tensor) -> Tensor:
        results = [getattr(self, name)(x, offsets) for name in self.input_projections]
        return self.down_proj(self.activation(results[0] if len(results) == 1 else torch.cat(results, -1)), offsets)

    def _unsorted(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
        """Returns the weighted results [tokens, k, hidden] for a few tokens on a GPU, and otherwise None."""
        if not x.is_cuda or torch.compiler.is_compiling() or torch.is_grad_enabled():
            return None
        children = child_modules(self)
        results: list[Any] = [_indexed(children[name], x, index) for name in self.input_projections]
        if any(each is None for each in results):
            return None
        hidden = self.activation((results[0] if len(results) == 1 else torch.cat(results, -1)).flatten(0, 1))
        return _indexed(children["down_proj"], hidden.reshape(*index.shape, -1), index, weights)


class DenseExperts(Experts):
    """Llama 4's experts. The model itself repeats each token for every expert, weights the copies, and sums them."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """Takes and returns [experts * tokens, hidden]."""
        steps = torch.arange(self.num_experts + 1, device=hidden_states.device)
        return self._sorted(hidden_states, steps * (hidden_states.shape[0] // self.num_experts))


def _sort(experts: Tensor, n_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the stable order of the rows by expert, each row's place in that order, and the experts' offsets."""
    bounds = torch.arange(n_experts + 1, device=experts.device)
    if not is_exporting():
        ordered, order = torch.sort(experts, stable=True)
        return order, torch.argsort(order), torch.searchsorted(ordered, bounds)
    # ExecuTorch cannot sort, so this counts. Rows that are out of range go last.
    experts = torch.where(experts < 0, n_experts, experts).clamp(max=n_experts)[:, None]
    offsets, is_member = (experts < bounds).long().sum(0), (experts == bounds).long()
    places = ((offsets + is_member.cumsum(0) - 1) * is_member).sum(1)
    return places.scatter(0, places, torch.arange(places.shape[0], device=places.device)), places, offsets


def _indexed(layer: nn.Module, x: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor | None:
    if type(layer) is not GroupedLinear or "forward" in vars(layer) or has_hooks(layer) or global_forward_hooks():
        return None  # whatever wraps or watches a layer expects its forward method to run
    x, bias = under_autocast(x, layer.bias)
    return indexed_linear(x, layer.weight.value, bias, index, weights)
