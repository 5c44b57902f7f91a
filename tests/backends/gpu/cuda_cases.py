"""Weights as the CUDA kernels' host code sees them, without any bytes."""

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda.weights import weight_of
from narrowfloat.ops.geometry import make_plan


def weight_like(spec, n, k):
    return weight_of(make_plan(nf.scheme(spec), (n, k), -1))
