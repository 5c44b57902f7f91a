"""The Triton GEMM, which accepts every operand on every GPU."""
