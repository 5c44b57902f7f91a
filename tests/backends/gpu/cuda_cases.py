"""Describes weights to the CUDA kernels' host code, without allocating them."""

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda.weights import describe_weight
from narrowfloat.ops.geometry import make_desc


def weight_like(spec, n, k):
    return describe_weight(make_desc(nf.scheme(spec), (n, k), -1))
