"""`Linear` and `Embedding`, with packed weights."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.ops.gemm import linear
from narrowfloat.ops.quantize import quantize
from narrowfloat.torch.nn.packed_weight import PackedWeight, as_weight, under_autocast


class Linear(nn.Module):
    """A linear layer, `x @ weight.T + bias`, whose weight stays packed. Only `x` and the bias get gradients.

    Args:
        weight: the quantized weight [out, in]. Pass another module's `PackedWeight` to tie the two.
        bias: the bias [out]. A parameter is shared, and any other tensor is copied.
        activations: the scheme, or "int8", to which `x` may be rounded before the matmul, as in `nf.linear`.
        dtype: what `weight.dtype` reports. The default is the bias's. The output always has the dtype of `x`.
        is_conv1d: whether the layer replaces GPT-2's Conv1D, whose weight checkpoints store transposed.
    """

    def __init__(
        self,
        weight: Quantized | PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: str | Scheme | None = None,
        dtype: torch.dtype | None = None,
        is_conv1d: bool = False,
    ) -> None:
        super().__init__()
        check_activations("Linear", activations)
        self.is_conv1d = is_conv1d
        self.weight = as_weight(weight, 2, "Linear", dtype or getattr(bias, "dtype", None))
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", as_bias("Linear", bias, self.weight))
        self.activations = activations

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, PackedWeight) and self.is_conv1d:
            value._is_conv1d = True
        super().__setattr__(name, value)

    @classmethod
    def from_module(
        cls, module: nn.Module, scheme: str | Scheme, *, activations: str | Scheme | None = None, **options: Any
    ) -> Self:
        """Quantizes an `nn.Linear` or a transformers Conv1D, and shares its bias. `options` go to `nf.quantize`."""
        if not (isinstance(module, nn.Linear) or is_conv1d(module)):
            raise InvalidTypeError(f"Linear.from_module: the module is a {type(module).__name__}", "pass an nn.Linear")
        weight = quantize(module.weight.T if is_conv1d(module) else module.weight, scheme, **options)
        return cls(weight, module.bias, activations=activations, dtype=module.weight.dtype, is_conv1d=is_conv1d(module))

    def forward(self, input: Tensor) -> Tensor:
        x, bias = under_autocast(input, self._parameters["bias"])  # `Module.__getattr__` would take a microsecond
        return linear(x, self._modules["weight"].value, bias, activations=self.activations)

    def extra_repr(self) -> str:
        text = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return text + (f", activations={str(self.activations)!r}" if self.activations else "")


class Embedding(nn.Module):
    """An embedding whose table stays packed. A lookup dequantizes only the selected rows.

    Args:
        weight: the quantized table, blocked along its rows. Pass a `Linear`'s `PackedWeight` to tie the two.
        padding_idx: is stored for code that reads it, and does not change a lookup.
        dtype: the dtype of the output.
    """

    def __init__(
        self, weight: Quantized | PackedWeight, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.weight = as_weight(weight, 2, "Embedding", dtype)
        if self.weight.axis != -1:
            raise InvalidValueError("Embedding: the weight is blocked along its columns", "quantize it with axis=-1")
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.rows(input)


def is_plain_linear(module: nn.Module) -> bool:
    """Returns whether the module computes what `nn.Linear` does. Falcon's subclass only spells that differently."""
    has_same_forward = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return isinstance(module, nn.Linear) and has_same_forward


def is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def check_activations(operation: str, activations: str | Scheme | None) -> None:
    if activations not in (None, "int8"):
        parse_scheme(operation, activations)


def as_bias(operation: str, bias: Tensor | None, weight: PackedWeight) -> nn.Parameter | None:
    """Returns a parameter as it is. Any other tensor is copied, so that training and loading do not change it."""
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not bias.is_floating_point() or bias.shape != weight.shape[:-1]:
        found = f"{bias.dtype} {tuple(bias.shape)}" if isinstance(bias, Tensor) else f"a {type(bias).__name__}"
        raise InvalidValueError(
            f"{operation}: the bias is {found}", f"pass a float tensor of shape {tuple(weight.shape[:-1])}"
        )
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone())
