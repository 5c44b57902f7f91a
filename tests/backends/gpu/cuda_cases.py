"""Weights as the CUDA kernels' host code sees them, without any bytes."""

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda.weights import weight_of
from narrowfloat.ops.geometry import make_desc


def weight_like(spec, n, k):
    return weight_of(make_desc(nf.scheme(spec), (n, k), -1))
