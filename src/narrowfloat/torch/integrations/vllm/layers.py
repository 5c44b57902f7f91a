"""What the plug-in computes: fused linear layers and experts, built from the parts that a rank has loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.errors import UnavailableError
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.gemm import grouped_linear, linear
from narrowfloat.torch.integrations.vllm.cutting import Matrix, can_join, join, share_tensor_scale
from narrowfloat.torch.nn.experts import Experts, GroupedLinear
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.packing import stack


class JoinedLinear(nn.Module):
    """Projections of one scheme, computed by one matmul.

    If their tensor scales differ, the matmul leaves them out, and each column of its float32 result is multiplied by
    its own. No block scale is rounded again, as it would be if they had to share one.
    """

    def __init__(self, parts: Sequence[Quantized], dtype: torch.dtype) -> None:
        super().__init__()
        weight, column_scales = join(parts), None
        if not share_tensor_scale(parts):
            column_scales = torch.cat([part.tensor_scale.expand(part.shape[0]) for part in parts])
            weight = assemble(weight, tensor_scale=torch.ones_like(weight.tensor_scale))
        self.weight = PackedWeight(weight, dtype)
        self.register_buffer("column_scales", column_scales)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scales = self._modules["weight"].value, self._buffers["column_scales"]
        if scales is None:
            return linear(x, weight, bias)
        y = linear(x, weight, out_dtype=torch.float32)
        out = x.new_empty(y.shape)  # so that scaling and rounding are one kernel
        return torch.mul(y, scales, out=out) if bias is None else torch.addcmul(bias, y, scales, out=out)

    def extra_repr(self) -> str:
        return "" if self.column_scales is None else "with a tensor scale for each column"


class FloatLinear(nn.Module):
    """A projection that was kept unquantized, although vLLM fuses it with quantized ones."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.contiguous())

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self.weight, bias)


class MixedLinear(nn.Module):
    """Projections of different schemes, with one matmul for each."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers, self.heights = nn.ModuleList(layers), [layer.weight.shape[0] for layer in layers]

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        biases = [None] * len(self.heights) if bias is None else bias.split(self.heights)
        return torch.cat([layer(x, each) for layer, each in zip(self.layers, biases, strict=True)], -1)


def fused_linear(parts: Sequence[Matrix], dtype: torch.dtype) -> nn.Module:
    """Returns a module that maps `x` and a bias to the parts' concatenated outputs."""
    runs: list[list[Any]] = []
    for part in parts:
        if runs and can_join(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    layers = [FloatLinear(run[0]) if isinstance(run[0], Tensor) else JoinedLinear(run, dtype) for run in runs]
    return layers[0] if len(layers) == 1 else MixedLinear(layers)


class FloatGroupedLinear(nn.Module):
    """A projection of experts that were kept unquantized."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, offsets, self.bias)


def fused_experts(
    inputs: Sequence[Sequence[Matrix]],
    outputs: Sequence[Sequence[Matrix]],
    biases: tuple[Tensor | None, Tensor | None],
    activation: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
) -> Experts:
    """Returns the experts, given the parts of each one's input projections and of its down projection.

    Gate and up are one stack unless their schemes or tensor scales differ. Experts whose schemes differ from each
    other's cannot be stacked, and are dequantized.
    """

    def joined(parts: Sequence[Any]) -> Matrix | None:
        return join(parts) if all(can_join(parts[0], part) for part in parts) and share_tensor_scale(parts) else None

    def projection(experts: Sequence[Sequence[Matrix]], bias: Tensor | None) -> nn.Module:
        matrices: list[Any] = [joined(parts) for parts in experts]
        if all(each is not None and each.scheme == matrices[0].scheme for each in matrices):
            return GroupedLinear(stack([PackedWeight(each).value for each in matrices]), bias, dtype=dtype)
        floats = (
            [each if isinstance(each, Tensor) else dequantize(each, dtype) for each in parts] for parts in experts
        )
        return FloatGroupedLinear(torch.stack([torch.cat(parts) for parts in floats]), bias)

    projections = {"down_proj": projection(outputs, biases[1])}
    has_halves = all(len(parts) == 2 and parts[0].shape == parts[1].shape for parts in inputs)
    is_quantized = any(isinstance(part, Quantized) for parts in inputs for part in parts)
    if has_halves and is_quantized and not all(can_join(*parts) and share_tensor_scale(parts) for parts in inputs):
        for half, name in enumerate(("gate_proj", "up_proj")):
            bias = None if biases[0] is None else biases[0].chunk(2, -1)[half].contiguous()
            projections[name] = projection([parts[half : half + 1] for parts in inputs], bias)
    else:
        projections["gate_up_proj"] = projection(inputs, biases[0])
    return Experts(projections, activation)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """The activation between an expert's projections, under vLLM's name for it. "swigluoai" is gpt-oss's."""

    name: str
    limit: float | None = None

    def __post_init__(self) -> None:
        is_known = self.name.removesuffix("_no_mul") in _FUNCTIONS or self.name == "swigluoai"
        if not is_known or (self.limit is not None and self.name not in ("silu", "swigluoai")):
            raise UnavailableError(
                f"--quantization narrowfloat has no experts with the activation {self.name}"
                + ("" if self.limit is None else f" limited to {self.limit}"),
                "serve this model without the plug-in",
            )

    def __call__(self, x: Tensor) -> Tensor:
        if self.name.endswith("_no_mul"):
            return _FUNCTIONS[self.name.removesuffix("_no_mul")](x)
        if self.name == "swigluoai":
            limit = self.limit or 7.0
            gate, up = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)
        gate, up = x.chunk(2, -1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return _FUNCTIONS[self.name](gate) * up
