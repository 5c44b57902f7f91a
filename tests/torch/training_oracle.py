"""What `TrainingLinear` should give: float64 GEMMs of operands that the NumPy reference quantized one by one."""

import pytest
import torch

import narrowfloat as nf
import narrowfloat.torch as nft

OPERAND_SCHEMES = {  # the scheme of activations and gradients, and that of weights
    "fp8_row": ("fp8_row", "fp8_row"),
    "fp8_block": ("fp8_group", "fp8_block"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "float4_e2m1fn/16x16/float8_e4m3fn/tensor"),
}


def make(scheme, leading=(40,), n=48, k=64, dtype=torch.float32, device="cpu", bias=True):
    """A layer, an input and the output's gradient. Magnitudes vary along both axes, so that the blocks' shapes show."""
    torch.manual_seed(0)

    def values(*shape):
        spread = torch.rand(*shape[:-1], 1).mul(3).exp() * torch.rand(shape[-1]).mul(3).exp()
        return (torch.randn(shape) * spread / 40).to(device, dtype)

    layer = nft.TrainingLinear(k, n, bias, device, dtype, scheme=scheme)
    layer.weight.data = values(n, k)
    return layer, values(*leading, k).requires_grad_(), values(*leading, n)


def run(layer, x, gradient, seed=None):
    """The output, and the gradients of whichever of x, the weight and the bias need one."""
    if seed is not None:
        torch.manual_seed(seed)
    y = layer(x)
    inputs = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y.detach(), *torch.autograd.grad(y, inputs, gradient.to(y.dtype))


def expected(layer, x, gradient, seed, rank=0):
    """What `run` gives after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    noise = torch.randint(1 << 62, (1,), device=x.device).item() + rank
    scheme, weights = OPERAND_SCHEMES[layer.scheme]
    is_fp4 = layer.scheme.endswith("fp4")
    hadamard = {"transform": "hadamard"} if is_fp4 else {}
    rounding = {"rounding": "stochastic", "seed": noise} if is_fp4 else {}
    rounding |= {"scale_rule": "rceil"} if scheme == "mxfp4" else {}

    def matrix(tensor):
        return torch.atleast_2d(tensor.detach().cpu()).flatten(0, -2)

    def rounded(tensor, scheme, axis, **options):
        return nf.dequantize(nf.quantize(matrix(tensor), scheme, axis=axis, **options)).double()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWFLOAT_BACKEND", "reference")
        y = rounded(x, scheme, -1) @ rounded(layer.weight, weights, -1).T
        of_x = rounded(gradient, scheme, -1, **rounding) @ rounded(layer.weight, weights, -2)
        of_weight = rounded(gradient, scheme, -2, **rounding, **hadamard).T @ rounded(x, scheme, -2, **hadamard)
    if layer.bias is None:
        return y.view(gradient.shape), of_x.view(x.shape), of_weight
    y += layer.bias.detach().cpu()
    return y.view(gradient.shape), of_x.view(x.shape), of_weight, matrix(gradient).double().sum(0)


def assert_near(found, wanted, tolerance):
    """Within `tolerance` of the norm. Quantizing otherwise would be off by 0.03 or more."""
    for a, b in zip(found, wanted, strict=True):
        assert a.shape == b.shape
        assert (a.cpu().double() - b.cpu()).norm() <= tolerance * b.norm()


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
