"""A mixture of experts whose weights are packed, all of a block's in one tensor."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.ops.gemm import grouped_linear
from narrowfloat.torch.nn.modules import as_bias
from narrowfloat.torch.nn.packed_weight import PackedWeight, as_weight, under_autocast

_FIRST = (("gate_up_proj",), ("gate_proj", "up_proj"), ("up_proj",))


class GroupedLinear(nn.Module):
    """`nf.grouped_linear` as a module: a weight [experts, out, in], and perhaps a bias [experts, out]."""

    def __init__(
        self, weight: Quantized | PackedWeight, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.weight = as_weight(weight, 3, "GroupedLinear", dtype or getattr(bias, "dtype", None))
        self.register_parameter("bias", as_bias("GroupedLinear", bias, self.weight))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        x, bias = under_autocast(x, self.bias)
        return grouped_linear(x, self.weight.value, offsets, bias)


class Experts(nn.Module):
    """Sends each token through its experts and sums the results. It is called as transformers' experts are.

    No shape depends on the routing and nothing waits for the device, so it compiles and a CUDA graph can capture it.

    Args:
        projections: `down_proj`, after `gate_up_proj`, or `gate_proj` and `up_proj`, or `up_proj` alone.
        activation: takes the first projections' results, side by side, to the input of `down_proj`.
    """

    def __init__(self, projections: Mapping[str, GroupedLinear], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        first = next((names for names in _FIRST if {*names, "down_proj"} == set(projections)), None)
        if first is None or len({each.weight.shape[0] for each in projections.values()}) != 1:
            raise InvalidValueError(
                f"Experts: the projections are {list(projections)}",
                "pass down_proj with gate_up_proj, with gate_proj "
                "and up_proj, or with up_proj, all for the same experts",
            )
        for name in (*first, "down_proj"):
            self.add_module(name, projections[name])
        self.first, self.activation, self.num_experts = first, activation, projections["down_proj"].weight.shape[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, width], and the others [tokens, k]. An index past the end adds nothing."""
        experts, order = torch.sort(top_k_index.reshape(-1), stable=True)
        offsets = torch.searchsorted(experts, torch.arange(self.num_experts + 1, device=experts.device))
        x = hidden_states[order // top_k_index.shape[-1]]
        results = [getattr(self, name)(x, offsets) for name in self.first]
        y = self.down_proj(self.activation(results[0] if len(results) == 1 else torch.cat(results, -1)), offsets)
        y = y[torch.argsort(order)].reshape(*top_k_index.shape, y.shape[-1])
        # Multiplying an unused slot by zero would not do, since its weight or its gradient may not be finite.
        shares = top_k_weights.where((top_k_index >= 0) & (top_k_index < self.num_experts), 0)
        return (y * shares[..., None]).sum(-2).to(hidden_states.dtype)
