"""vLLM's quantization methods. Each gives its layer placeholders, and after loading a module from `layers.py`."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

from narrowfloat.errors import UnavailableError
from narrowfloat.torch.integrations.vllm.layers import Activation
from narrowfloat.torch.integrations.vllm.placeholders import Placeholder, Slot


class LinearMethod(LinearMethodBase):
    """Serves linear layers, embeddings and heads."""

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        slot = Slot(layer.prefix, (sum(output_partition_sizes), input_size_per_partition))
        layer.weight = _parameter(slot, params_dtype, input_dim=1, output_dim=0, **attributes)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.packed.forward(x, bias)

    def embedding(self, layer: nn.Module, index: Tensor) -> Tensor:
        return layer.weight.rows(index)


class ExpertsMethod(FusedMoEMethodBase):
    """Serves a block's routed experts. vLLM runs the router and the shared experts."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self.activation = Activation(moe.activation.value, moe.swiglu_limit)
        usual = (1.702, 1.0) if self.activation.name == "swigluoai" else (1.0, 0.0)
        if moe.swiglu_alpha not in (None, usual[0]) or moe.swiglu_beta not in (None, usual[1]):
            raise UnavailableError(
                f"--quantization narrowfloat has no SwiGLU with alpha {moe.swiglu_alpha} and beta {moe.swiglu_beta}",
                "serve this model without the plug-in",
            )

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width = intermediate_size_per_partition
        shapes = {"w13": (width * (1 + self.moe.is_act_and_mul), hidden_size), "w2": (hidden_size, width)}
        for name, shape in shapes.items():
            slot = Slot(f"{layer.layer_name}.{name}", (num_experts, *shape))
            layer.register_parameter(f"{name}_weight", _parameter(slot, params_dtype, **attributes))
            if self.moe.has_bias:
                bias = nn.Parameter(torch.zeros(num_experts, shape[0], dtype=params_dtype), requires_grad=False)
                vars(bias).update(attributes)
                layer.register_parameter(f"{name}_bias", bias)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(self, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if not layer.apply_router_weight_on_input:
            return layer.packed(x, topk_ids.long(), topk_weights)
        inputs = (x[:, None] * topk_weights[..., None]).to(x.dtype).flatten(0, 1)
        y = layer.packed(inputs, topk_ids.long().reshape(-1, 1), torch.ones_like(topk_weights).reshape(-1, 1))
        return y.unflatten(0, topk_ids.shape).sum(1)


def _parameter(slot: Slot, dtype: torch.dtype, **attributes: Any) -> nn.Parameter:
    parameter = nn.Parameter(Placeholder(slot, dtype, torch.get_default_device()), requires_grad=False)
    vars(parameter).update(attributes)
    return parameter
